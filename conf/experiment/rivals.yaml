# @package _global_
# Every method within the multiply-adds of five members at budget=0.25. A method spends less where
# that is better on FashionMNIST's held-out images. Add seed=0,1,2 for intervals over seeds.
grids:
  - task: fashion_lenet
    recipe: fast
    method: deep_ens,hatch_a,hatch_b,snapshot
    budget: 0.25
  # Its early members are narrower, so the same multiply-adds buy more epochs.
  - task: fashion_lenet
    recipe: fast
    method: hatch_chain
    budget: 0.33
  - task: fashion_lenet
    recipe: fast
    method: mimo
    ensemble_size: 2
    budget: 0.25
  - task: fashion_lenet
    recipe: fast
    method: swag
    budget: 0.1875
  - task: fashion_lenet
    recipe: fast
    method: vanilla,mc_dropout,laplace,batch_ensemble
    budget: 0.125
