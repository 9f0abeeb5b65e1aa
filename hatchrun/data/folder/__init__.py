"""A user's folder of images, labelled by its subfolders or by a sheet."""
