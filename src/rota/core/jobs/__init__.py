"""A job's life: admission, what users do to it, its attempts, retries and dependencies, and its setup slots."""
