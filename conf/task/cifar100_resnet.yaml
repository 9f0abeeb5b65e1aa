# The paper's Task 4, on CIFAR-100.
name: cifar100_resnet
dataset: cifar100
model: cifar_resnet18
# The whole first stage: the stem shares its channels with both blocks' outputs.
layers: [conv1, layer1.0.conv1, layer1.1.conv1]
flip: true
crop: 0.125
epochs: 200
batch_size: 128
lr: 0.1
