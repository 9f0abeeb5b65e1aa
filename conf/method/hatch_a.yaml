# HatchEnsemble A: members hatched from one SeedNet, all with the same widths.
name: hatch_a
