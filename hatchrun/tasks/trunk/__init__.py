"""The task of members that share a frozen trunk, and train only the layers above it."""
