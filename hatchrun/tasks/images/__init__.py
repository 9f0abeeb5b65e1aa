"""Tasks on a built-in data set or a folder of images."""
