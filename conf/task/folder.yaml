# Your own images, in a folder for each class: task.path=DIR.
defaults:
  - override /recipe@_global_.recipe: fast

name: folder
model: auto
# No flips unless asked for: they would spoil text, digits and anything with a left and a right.
crop: auto
