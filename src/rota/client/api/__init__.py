"""`rota.Client`, whose methods are in one module for each group."""
