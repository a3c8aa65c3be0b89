"""examples/particles.py in plain mpi4py."""

import numpy as np
from mpi4py import MPI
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


def rebalance(comm: MPI.Intracomm, stars: Stars) -> Stars:
    costs = count_substeps(stars)
    before = (comm.exscan(costs.sum()) or 0) + costs.cumsum() - costs
    ranks = before * comm.size // comm.allreduce(costs.sum())
    return np.concatenate(comm.alltoall([stars[ranks == rank] for rank in range(comm.size)]))


def orbit(comm: MPI.Intracomm, count: int, steps: int) -> Stars | None:
    stars = rebalance(comm, np.array_split(make_cluster(count), comm.size)[comm.rank])
    for _ in range(steps):
        advance(stars)
        stars = rebalance(comm, stars)
    shares = comm.gather(stars)
    return np.concatenate(shares) if shares else None


if __name__ == "__main__":
    result = orbit(MPI.COMM_WORLD, 2000, 40)
    if result is not None:
        radius = np.median(softened_radius(result["x"]))
        print(f"Half of the stars are within a radius of {radius:.4f}")
