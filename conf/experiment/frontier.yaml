# @package _global_
# Five ways to spend the same budget. Add task=... for another task.
grids:
  - task: fashion_lenet
    recipe: fast
    method: vanilla,snapshot,deep_ens,hatch_b,hatch_chain
    budget: 0.125,0.25,0.5
  # The SeedNet exists already: see the extra_cost column.
  - task: fashion_lenet
    recipe: fast
    method: hatch_b
    method.seednet: paper
    budget: 0.125,0.25,0.5
  # The yardstick for the deep-ensemble equivalent.
  - task: fashion_lenet
    recipe: paper
    method: deep_ens
