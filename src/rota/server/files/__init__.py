"""Files that tasks write away from the submit directory, and getting them to where they are needed.

Commands, links and routes import this.
"""
