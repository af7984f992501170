"""A cluster's storage: checking it, making room, and WEKA."""
