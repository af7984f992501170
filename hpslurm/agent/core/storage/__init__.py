"""What lies under a job: file systems, things built once, copies to S3, and WEKA."""
