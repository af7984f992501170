"""Writing, changing and linting job files and scripts, on this machine."""
