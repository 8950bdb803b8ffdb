"""Reading the options that a job script carries, and those typed for another scheduler's submit command."""
