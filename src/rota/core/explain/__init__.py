"""Why a job waits, when it may start, and what would start it sooner. None of this changes the state."""
