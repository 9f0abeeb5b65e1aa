"""What is learnt from what: a model, its data and its loss."""
