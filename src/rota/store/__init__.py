"""What the server keeps on disk. The only SQL in rota."""
