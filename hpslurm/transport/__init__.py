"""Ways to start a command on the head node. Everything else travels over its standard streams."""
