# @package _global_
# The paper's Figures 6 and 7.
shift: true

grids:
  - task: cifar_resnet,tiny_resnet
    method: vanilla,mc_dropout,deep_ens,hatch_a,hatch_b
    method.dropout: 0.1,0.2,0.5
