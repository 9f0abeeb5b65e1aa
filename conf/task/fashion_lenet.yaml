# The paper's Task 2.
name: fashion_lenet
dataset: fashion
model: lenet
layers: [conv1, conv2]
epochs: 40
batch_size: 128
lr: 0.01
budget: 0.5
