# The paper's Task 3.
name: cifar_vgg
dataset: cifar10
model: cifar_vgg11
layers: [conv1, conv2]
flip: true
crop: 0.125
epochs: 200
batch_size: 128
lr: 0.1
