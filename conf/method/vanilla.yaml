# One network.
name: vanilla
