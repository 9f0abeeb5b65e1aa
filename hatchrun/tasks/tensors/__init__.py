"""Tasks on a user's own module and tensors or Dataset."""
