"""Labels from a sheet with a row for each image.

`cells` reads the file, `table` finds its header and the images that it names, `roles` decides what
each column is for, `spellings` turns labels into classes, and `rows` puts these together.
"""
