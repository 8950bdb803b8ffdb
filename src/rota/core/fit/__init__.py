"""Does this fit there: the one set of checks for placement, admission, the autoscaler and `rota why`.

`capacity` is about amounts, `node_filters` about all else, and `feasibility` asks both. `user_limits` and
`pool_limits` are about what a user and a pool may have. It imports only `state`, and changes nothing.
"""
