"""The operations on storage: checks, room, venvs and images, copies to S3, and WEKA."""
