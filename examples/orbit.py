"""One point of a sweep: is the logistic map x -> rate * x * (1 - x) chaotic at this rate?

rota run --params examples/orbits.csv -- python3 examples/orbit.py {rate} {start}
"""

import math
import sys


def lyapunov(rate: float, start: float = 0.4, steps: int = 200_000) -> float:
    """How fast neighbouring orbits part. Above zero means chaos."""
    x, total = start, 0.0
    for _ in range(steps):
        x = rate * x * (1 - x)
        total += math.log(abs(rate * (1 - 2 * x)) or 1e-300)
    return total / steps


if __name__ == "__main__":
    rate, start = map(float, sys.argv[1:])
    exponent = lyapunov(rate, start)
    print(f"rate {rate:.2f}: exponent {exponent:+.3f}, {'chaotic' if exponent > 0 else 'stable'}")
