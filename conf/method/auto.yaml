# hatch_chain for a convolutional network from scratch, under recipe=fast, on 5,000 samples or more.
# Otherwise hatch_b.
name: auto
