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
muon_lr: 0.04
normalised:
  min_images: 20000
scratch:
  noise: 1.0
  keep: 0.5
  chain_keep: 0.9  # for each of a member's epochs beyond the first
  chain_from: 5000  # training samples, from which method=auto is a chain
  seednet_share: 0.125
# Weights that were trained elsewhere know things that these images cannot teach again.
trained:
  optimizer: adamw  # at a rate that follows the number of weights
  batch_size: 32
  warmup: 0.1
  clip: 1.0
  noise: 0.5
  keep: 1.0
  share: true
  seednet_share: 0.3  # only if the model does not end in a Linear layer, and so has no probe
