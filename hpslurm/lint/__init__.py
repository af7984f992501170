"""Rules over a parsed sbatch script."""
