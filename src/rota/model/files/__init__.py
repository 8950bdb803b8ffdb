"""Files that travel with a job, and whether they need to."""
