"""Creating, changing, repairing and deleting HyperPod clusters."""
