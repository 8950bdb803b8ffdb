"""Which job gets the next slot and where, and which tasks stream through the slots.

`placement` grants slots and `batching` feeds them. It imports only `state` and `fit`.
"""
