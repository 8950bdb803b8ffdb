"""Reading the options that a job script carries, and those typed for another scheduler's submit command.

Each dialect translates into rota's own job options. The client and the shims may import this.
"""
