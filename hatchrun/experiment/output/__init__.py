"""What a command writes and prints beside its results: folders, logs and the plan."""
