"""What requests read, from the core for what is live and from the store for the rest.

Routes and links import this.
"""
