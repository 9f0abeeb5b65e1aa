# scikit-learn's bundled 8×8 digits: no download, and done in seconds.
name: digits
dataset: digits
model: digitnet
layers: [conv1, conv2]
epochs: 30
batch_size: 64
lr: 0.05
