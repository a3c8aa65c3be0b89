"""Particles that fly round a ring, each member holding those in its own stretch."""

import dpm
import numpy as np
from numpy.typing import NDArray

PARTICLE = np.dtype([("id", "i8"), ("x", "f8"), ("v", "f8")])


def fly(world: dpm.World, count: int, steps: int) -> tuple[NDArray[np.void], int] | None:
    def first_share() -> NDArray[np.void]:
        # Drawn by key, so the particles are the same at any starting size.
        everyone = np.zeros(count, PARTICLE)
        everyone["id"] = np.arange(count)
        everyone["x"] = world.rng(1, key="x").random(count)
        everyone["v"] = world.rng(1, key="v").normal(0, 0.02, count)
        return everyone[world.rank :: world.size]

    particles = world.rows("particles", first_share)
    laps = world.tally("laps")
    for _ in world.steps(steps):
        own = particles.local
        own["x"] += own["v"]
        laps.add(np.count_nonzero((own["x"] < 0) | (own["x"] >= 1)))
        own["x"] %= 1
        particles.migrate(np.minimum(own["x"] * world.size, world.size - 1).astype(int))

    total, shares = laps.total(), world.comm.gather(particles.local)
    return (np.sort(np.concatenate(shares), order="id"), total) if shares else None


if __name__ == "__main__":
    elastic = dpm.run(fly, 10_000, 200, schedule={50: 4, 101: 1, 150: 3})
    fixed = dpm.run(fly, 10_000, 200)
    if elastic:
        same = np.array_equal(elastic[0], fixed[0]) and elastic[1] == fixed[1]
        print(f"{len(elastic[0])} particles made {elastic[1]} laps; same at a fixed size: {same}")
