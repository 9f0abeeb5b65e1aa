# The paper's Task 5.
name: tiny_resnet
dataset: tiny_imagenet
model: cifar_resnet18
layers: [conv1, layer1.0.conv1, layer1.1.conv1]
flip: true
crop: 0.0625
epochs: 200
batch_size: 200
lr: 0.1
