"""Architectures by name: the built-in ones, published ones, and users' own."""
