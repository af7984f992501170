"""What runs in a job's tasks. All but the relay are copied into each run, and use the program's own environment."""
