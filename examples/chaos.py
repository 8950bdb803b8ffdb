"""The same question at 2,000 rates, as Python calls. A second run finds them all in the cache."""

from orbit import lyapunov

import rota

rates = [3.5 + step / 4_000 for step in range(2_000)]
with rota.Executor(name="chaos", cache=True) as executor:
    futures = [executor.submit(lyapunov, rate, steps=10_000) for rate in rates]

chaotic = [rate for rate, future in zip(rates, futures, strict=True) if future.result() > 0.005]
print(f"{len(chaotic):,} of {len(rates):,} rates are chaotic; the first is {chaotic[0]:.4f}")
print(f"{sum(not future.cached for future in futures):,} were computed")
