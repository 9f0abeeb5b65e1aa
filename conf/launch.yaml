# What a launcher plugin composes for each job: only its place in the planned sweep.
job: 0

hydra:
  output_subdir: null
