"""The workers of a sweep, which claim trials and run them."""
