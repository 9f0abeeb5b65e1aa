"""Cheap neural-network ensembles."""

__version__ = "0.1.0"
