"""joblib's backend "rota"."""
