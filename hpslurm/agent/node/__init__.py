"""Files that are copied into each run, and work in the program's own environment. None imports the agent."""
