"""The commands under `hpslurm cluster`."""
