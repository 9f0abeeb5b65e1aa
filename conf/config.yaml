# Every setting and its default is in hatchrun/settings.py and docs/settings.md.
# A group may choose for those above it, as task=folder chooses recipe=fast.
defaults:
  - widening: paper
  - recipe: paper
  - method: auto
  - task: digits
  - experiment: null
  - _self_
