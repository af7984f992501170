"""A real Slurm with several nodes, all on this machine."""
