"""Sweeps. Slurm places an array of workers, and each takes trials until none is left.

An attempt at a trial belongs to whoever creates its claim, and its result is a line in that worker's journal.
"""
