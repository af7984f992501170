"""The requests that the agent answers on the head node. `main.OPERATIONS` says which module has each."""
