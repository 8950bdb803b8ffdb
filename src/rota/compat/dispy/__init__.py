"""What is behind `rota.dispy`. Nodes import `remote`, so this file imports nothing."""
