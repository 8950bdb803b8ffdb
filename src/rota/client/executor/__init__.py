"""`rota.Executor`, its futures, and its link to its job."""
