"""A job's way to the cluster: check, probe, render, upload, sbatch."""
