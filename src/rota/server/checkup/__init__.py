"""The server's part of `rota doctor`: asking the nodes, and judging what they and the cluster's state show."""
