"""joblib's backend "rota".

Only `rota` and joblib import it.
"""
