# The paper's training. Each task gives its epochs, batch size and rate.
name: paper
optimizer: sgd
schedule: steps
weight_decay: 0.0005
hatch_lr: 0.5
hatch_epochs: 0.6
hatch_clip: 100.0
scratch:
  noise: 8.0
trained:
  noise: 1.0
  hatch_clip: 1.0
