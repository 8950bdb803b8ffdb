"""Which machines to start and to stop. It changes only their records; the server acts on those.

`scaling.decide` is one pass of it. `demand` finds what waiting work needs, and `machines` has a machine's life.
"""
