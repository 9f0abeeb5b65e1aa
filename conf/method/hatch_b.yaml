# HatchEnsemble B: members hatched from one SeedNet, each with its own widths.
name: hatch_b
