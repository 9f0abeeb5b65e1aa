"""Splitting samples so that no duplicate and no group is in two splits."""
