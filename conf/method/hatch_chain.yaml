# Each member is hatched from the one before.
name: hatch_chain
