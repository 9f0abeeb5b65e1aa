# Each member takes the next multiple of 16: LeNet 16-32, 32-48, ...; ResNet-18 80, 96, ...
name: aligned
step: 16
multiple: 16
