"""The library's data: tensors, arrays, DataFrames and Datasets."""
