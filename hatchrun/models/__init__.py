"""Architectures, checkpoints, and what a forward pass tells about a model."""
