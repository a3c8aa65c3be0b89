"""A parameter sweep on a pool of workers that follows its queue.

It counts the cycles of the logistic map for many growth rates. While it runs, try
`dpm status sweep` and `dpm resize sweep 1` in another terminal.
"""

import argparse
import collections

import dpm
import numpy as np

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rates", type=int, default=4000)
parser.add_argument("--steps", type=int, default=200_000)
options = parser.parse_args()


def period(rate: float) -> int:
    """Return the length of the cycle that the map settles into, or 0 if it is above 16."""
    x = 0.5
    for _ in range(options.steps):
        x = rate * x * (1 - x)
    start = x
    for length in range(1, 17):
        x = rate * x * (1 - x)
        if abs(x - start) < 1e-6:
            return length
    return 0


rates = np.linspace(2.8, 4, options.rates, endpoint=False).tolist()
with dpm.Executor(min_workers=1) as pool:
    periods = list(pool.map(period, rates, progress=True))

for length, count in collections.Counter(periods).most_common(5):
    first = rates[periods.index(length)]
    print(f"period {length or 'above 16'}: {count} rates, from {first:.3f}")
