"""rows.migrate of a million rows to random ranks, against NumPy's sorting and Alltoallv."""

import dpm
import numpy as np
from harness import race, report
from mpi4py import MPI

ROWS = 1_000_000


def by_hand(comm: MPI.Intracomm, rows: np.ndarray, destinations: np.ndarray) -> np.ndarray:
    order = np.argsort(destinations.astype(np.int16), kind="stable")  # a radix sort
    sent, received = np.bincount(destinations, minlength=comm.size), np.empty(comm.size, int)
    comm.Alltoall(sent, received)
    arrived, width = np.empty((received.sum(), rows.shape[1])), rows.shape[1]
    comm.Alltoallv([rows.take(order, axis=0), sent * width], [arrived, received * width])
    return arrived


def compare(world: dpm.World) -> list[list[float]]:
    first = world.rng(1).random((ROWS // world.size, 3))
    destinations = world.rng(2).integers(world.size, size=len(first))
    rows = world.rows("rows", lambda: first)

    def by_dpm() -> np.ndarray:
        rows.local = first
        rows.migrate(destinations)
        return rows.local

    assert np.array_equal(by_dpm(), by_hand(world.comm, first, destinations))
    return race([by_dpm, lambda: by_hand(world.comm, first, destinations)], 3)


if __name__ == "__main__":
    ours, theirs = dpm.run(compare, result="all")
    report("`rows.migrate`, a million rows", ours, "NumPy's sort and Alltoallv", theirs, 1)
