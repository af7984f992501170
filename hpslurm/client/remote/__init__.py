"""The way from a laptop to a head node: connecting, routes through SSH and SSM, and keys."""
