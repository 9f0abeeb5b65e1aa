"""The training loop, its optimisers, and the store of trained networks."""
