# Short Muon runs within a budget. docs/recipes.md has the measurements behind each choice.
defaults:
  - override /widening@_global_.widening: wide

name: fast
optimizer: muon
schedule: linear
batch_size: 512  # at most
weight_decay: 0.05
warmup: 0.05
clip: 2.0
hatch_lr: 1.0
scratch:
  lr: 0.04
  noise: 1.0
  keep: 0.5
  seednet_share: 0.125
# Weights that were trained elsewhere know things that these images cannot teach again.
trained:
  lr: 0.01
  noise: 0.5
  keep: 1.0
  seednet_share: 0.3
