"""The rota command. One module for each group of commands."""
