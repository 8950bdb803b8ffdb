"""`rota setup`, which makes a machine a head node or a compute node, and `rota doctor`, which checks the result."""
