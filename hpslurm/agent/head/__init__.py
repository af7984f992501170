"""Answers one request on the head node. `operations.py` says which module has each operation."""
