# @package _global_
# Every task and method.
grids:
  - task: mnist_lenet,fashion_lenet,cifar_vgg,cifar_resnet,tiny_resnet
    method: vanilla,mc_dropout,deep_ens,hatch_a,hatch_b
    method.dropout: 0.1,0.2,0.5
