"""How far the seeded and fuzzed tests search. `make test` is quick, and `.ci/run` sets EFFORT=5."""

import os

EFFORT = int(os.environ.get("EFFORT", "1"))
