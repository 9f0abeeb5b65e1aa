# @package _global_
# Ensembles of 1 to 10: table4.csv scores the first 1, 2, ... members of each.
grids:
  - task: cifar_resnet
    method: deep_ens,hatch_a,hatch_b
    widening: ladder
    ensemble_size: 10
