# @package _global_
# How much members disagree.
grids:
  - task: cifar_resnet
    method: mc_dropout,deep_ens,hatch_a,hatch_b
    method.dropout: 0.1,0.2,0.5
