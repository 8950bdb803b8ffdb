"""The HTTP API. A route reads its request, calls a command, a query or a link, and decides nothing itself.

`app` puts them together. Only the event loop and its listeners import this.
"""
