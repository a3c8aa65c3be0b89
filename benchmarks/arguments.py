"""A ``dpm.run`` of three steps that never changes, with large arguments.

Each rank must read an argument once, to show that all have passed the same.
"""

import functools

import dpm
import numpy as np
import xxhash
from harness import race, report

TARGET_SECONDS, ENTRIES = 0.005, 300_000


def idle(world: dpm.World, argument: object) -> None:
    for _ in world.steps(3):
        pass


def main() -> None:
    array = np.arange(12_500_000, dtype=float)
    arguments = {
        "a 100 MB array": array,
        "a dict of 300,000 numbers": {n: n / 2 for n in range(ENTRIES)},
        "a dict of 300,000 names": {f"name {n}": n for n in range(ENTRIES)},
        "a list of 300,000 pairs": [(n, n / 2) for n in range(ENTRIES)],
    }
    runs = [functools.partial(dpm.run, idle, it) for it in (*arguments.values(), None)]
    *ours, bare, hashed = race([*runs, lambda: xxhash.xxh3_64_intdigest(array.data)], 1, 9)
    for name, samples in zip(arguments, ours, strict=True):
        report(f"`dpm.run` with {name}", samples, "5 ms", [TARGET_SECONDS], 1)
    report("`dpm.run` with a 100 MB array", ours[0], "one hash of it", hashed, None)
    report("`dpm.run` with no data", bare, "5 ms", [TARGET_SECONDS], None)


if __name__ == "__main__":
    main()
