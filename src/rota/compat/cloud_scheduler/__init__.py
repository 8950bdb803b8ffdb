"""Converting Cloud Scheduler's configuration files."""
