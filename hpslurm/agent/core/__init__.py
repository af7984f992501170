"""Records, the run store, the verdict, calls to Slurm and diagnosis. It imports nothing from the folders beside it."""
