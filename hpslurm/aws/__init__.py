"""Calls to AWS. boto3 takes half a second to load, so only commands that need it import this package."""
