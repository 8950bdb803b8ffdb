"""How tests start rota's processes cheaply, do without them, and see what they logged."""
