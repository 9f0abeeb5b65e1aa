# The paper's Task 1.
name: mnist_lenet
dataset: mnist
model: lenet
layers: [conv1, conv2]
epochs: 20
batch_size: 128
lr: 0.01
