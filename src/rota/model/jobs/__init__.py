"""Jobs, their tasks, and what they run."""
