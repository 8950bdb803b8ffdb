"""What requests change.

Each function runs inside one of the writer's rounds. Routes and links import this.
"""
