"""What the server keeps: the schema and its migrations, a module of queries for each concern, and the blobs.

`store.Store` opens them together. All SQL is here, and only the server imports this.
"""
