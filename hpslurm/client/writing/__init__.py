"""Writing and changing job files, on this machine."""
