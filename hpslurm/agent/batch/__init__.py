"""What runs on a job's batch host: the supervisor, its attempts, and what a sweep's workers share with it."""
