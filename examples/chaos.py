"""The same question at 10,000 rates, as Python calls."""

from orbit import lyapunov

import rota

rates = [3.5 + step / 20_000 for step in range(10_000)]
with rota.Executor(name="chaos") as executor:
    exponents = list(executor.map(lambda rate: lyapunov(rate, steps=2_000), rates))

chaotic = [rate for rate, exponent in zip(rates, exponents, strict=True) if exponent > 0.005]
print(f"{len(chaotic):,} of {len(rates):,} rates are chaotic; the first is {chaotic[0]:.4f}")
