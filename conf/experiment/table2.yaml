# @package _global_
# The cost of matching a Deep Ensemble member's accuracy.
method:
  stop: match

grids:
  - task: cifar_vgg,cifar_resnet
    method: vanilla,deep_ens,hatch_a,hatch_b
  - task: cifar_resnet
    method: deep_ens,hatch_a,hatch_b
    ensemble_size: 10
