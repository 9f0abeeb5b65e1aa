"""The one splitter, which folders, tensors and the built-in sets all call with plain arrays.

`separation.separate` joins copies and groups into clusters, to which `shots.link` may add repeated
shots. `division.divide` then draws the splits so that no cluster is in two of them.
"""
