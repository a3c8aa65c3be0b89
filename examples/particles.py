"""Stars orbit in a cluster. Those in its dense core need many more substeps than the rest.

The members therefore hold equal shares of the substeps, and not of the stars.
"""

import dpm
import numpy as np
from numpy.typing import NDArray

STAR = np.dtype([("x", "f8", 3), ("v", "f8", 3)])
Stars = NDArray[np.void]
DT = 0.05


def make_cluster(count: int) -> Stars:
    rng, stars = np.random.default_rng(1), np.zeros(count, STAR)
    stars["x"] = rng.normal(size=(count, 3)) * np.geomspace(0.05, 5, count)[:, None]
    stars["v"] = rng.normal(0, 0.3, (count, 3))
    return stars


def softened_radius(x: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.sqrt((x * x).sum(axis=1) + 0.01)


def count_substeps(stars: Stars) -> NDArray[np.float64]:
    return np.ceil(3 / softened_radius(stars["x"]))


def advance(stars: Stars) -> None:
    x, v, substeps = stars["x"], stars["v"], count_substeps(stars)
    for done in range(int(substeps.max(initial=0))):
        busy = substeps > done
        dt, r = DT / substeps[busy, None], softened_radius(x[busy])[:, None]
        v[busy] -= dt * x[busy] / (r * r * r)
        x[busy] += dt * v[busy]


def orbit(world: dpm.World, count: int, steps: int) -> Stars | None:
    def first_share() -> Stars:
        return np.array_split(make_cluster(count), world.size)[world.rank]

    stars = world.rows("stars", first_share, weight=count_substeps)
    for _ in world.steps(steps):
        advance(stars.local)
        stars.rebalance()  # the costs have changed with the positions
    shares = world.comm.gather(stars.local)
    return np.concatenate(shares) if shares else None


if __name__ == "__main__":
    result = dpm.run(orbit, 2000, 40, schedule={10: 4, 25: 3})
    if result is not None:
        radius = np.median(softened_radius(result["x"]))
        print(f"Half of the stars are within a radius of {radius:.4f}")
