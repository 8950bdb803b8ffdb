"""From a user's options to a job on the server."""
