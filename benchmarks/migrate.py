"""rows.migrate of a million rows to random ranks, against NumPy's sorting and Alltoallv."""

import dpm
import numpy as np
from harness import race, report
from mpi4py import MPI

ROWS = 1_000_000
PARTICLE = np.dtype([("id", "i8"), ("position", "f8", 3), ("velocity", "f4", 3), ("kind", "u1")])


def by_hand(comm: MPI.Intracomm, rows: np.ndarray, destinations: np.ndarray) -> np.ndarray:
    order = np.argsort(destinations.astype(np.int16), kind="stable")  # a radix sort
    sent, received = np.bincount(destinations, minlength=comm.size), np.empty(comm.size, int)
    comm.Alltoall(sent, received)
    arrived, width = np.empty((received.sum(), *rows.shape[1:]), rows.dtype), rows[:1].nbytes
    ordered = rows.take(order, axis=0)
    comm.Alltoallv([ordered.view("u1"), sent * width], [arrived.view("u1"), received * width])
    return arrived


def compare(world: dpm.World, dtype: np.dtype) -> list[list[float]]:
    first = np.frombuffer(world.rng(1).bytes(ROWS // world.size * dtype.itemsize), dtype).copy()
    destinations = world.rng(2).integers(world.size, size=len(first))
    rows = world.rows("rows", lambda: first)

    def by_dpm() -> np.ndarray:
        rows.local = first
        rows.migrate(destinations)
        return rows.local

    assert by_dpm().tobytes() == by_hand(world.comm, first, destinations).tobytes()
    return race([by_dpm, lambda: by_hand(world.comm, first, destinations)], 3)


if __name__ == "__main__":
    for label, row in ("rows", np.dtype(("f8", 3))), ("structured rows", PARTICLE):
        ours, theirs = dpm.run(compare, row, result="all")
        report(
            f"`rows.migrate`, a million {label}", ours, "NumPy's sort and Alltoallv", theirs, 0.7
        )
