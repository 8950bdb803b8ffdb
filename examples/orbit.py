"""One point of a sweep: is the logistic map x -> rate * x * (1 - x) chaotic at this rate?

rota run --grid rate=2.8,3.7 --grid start=0.2,0.4 -- python3 examples/orbit.py {rate} {start}
"""

import json
import math
import os
import sys


def lyapunov(rate: float, start: float = 0.4, steps: int = 200_000) -> float:
    """How fast neighbouring orbits part. Above zero means chaos."""
    if not 0 < start < 1:
        raise ValueError(f"the start {start} is not between 0 and 1")
    x, total = start, 0.0
    for step in range(steps):
        x = rate * x * (1 - x)
        if x < 0:
            raise OverflowError(f"the orbit escapes at step {step}")
        total += math.log(abs(rate * (1 - 2 * x)) or 1e-300)
    return total / steps


if __name__ == "__main__":
    rate, start = map(float, sys.argv[1:])
    exponent = lyapunov(rate, start)
    with open(os.environ.get("ROTA_RESULT", "/dev/stdout"), "w") as result:
        json.dump({"exponent": exponent, "chaotic": exponent > 0}, result)
