"""Faster ways to compute a training step."""
