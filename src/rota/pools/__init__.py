"""Sources of machines: one contract, and one module for each kind."""
