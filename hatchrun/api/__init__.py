"""The library: Python objects become `Settings` and a `Task`, and go through the pipeline."""
