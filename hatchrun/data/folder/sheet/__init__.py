"""Labels from a sheet with a row for each image.

`cells` reads the file, `table` finds its header and the images that it names, `roles` decides what
each column is for, `labels` decides what kind of target that gives, and `rows` puts these together.
The kinds are read by `spellings` (classes), `label_sets` (multi-label) and `numbers` (regression).
"""
