"""dpm.exchange of an array with each of a rank's neighbours on a ring, against mpi4py."""

from collections.abc import Callable
from itertools import count

import dpm
import numpy as np
from harness import race, report
from mpi4py import MPI

COMM = MPI.COMM_WORLD
Arrays = dict[int, np.ndarray]
ROUNDS = count()


def nbx(payloads: Arrays) -> Arrays:
    """It knows the dtype and shape, which dpm has to send."""
    tag, status, received, barrier = next(ROUNDS) % 2, MPI.Status(), {}, None
    sends = [COMM.Issend(array, rank, tag) for rank, array in payloads.items()]
    while barrier is None or not barrier.Test():
        if message := COMM.Improbe(MPI.ANY_SOURCE, tag, status):
            received[status.source] = array = np.empty(status.count // 8)
            message.Recv(array)
        elif barrier is None and MPI.Request.Testall(sends):
            barrier = COMM.Ibarrier()
    return received


def contenders(size: int) -> list[Callable[[], object]]:
    peers = (COMM.rank + 1) % COMM.size, (COMM.rank - 1) % COMM.size
    payloads = {peer: np.ones(size // 8) for peer in peers}
    listed = [payloads.get(rank) for rank in range(COMM.size)]
    return [
        lambda: dpm.exchange(payloads, COMM),
        lambda: nbx(payloads),
        lambda: COMM.alltoall(listed),
    ]


def main() -> None:
    sizes = {"8 B": 8, "1 KiB": 2**10, "64 KiB": 2**16, "8 MiB": 2**23}
    for label, size in sizes.items() if COMM.size == 2 else [("1 KiB", 2**10)]:
        repeats = 5 if size > 2**20 else 2000 if COMM.size == 2 else 100
        # In two races, since whoever follows alltoall finds the heap trimmed.
        by_dpm, *baselines = contenders(size)
        (ours, by_nbx), (again, by_alltoall) = (race([by_dpm, it], repeats) for it in baselines)
        name, judged = f"exchange, {label}, {COMM.size} ranks", (size, COMM.size) == (1024, 2)
        report(name, ours, "NBX in mpi4py", by_nbx, 1 / 4 if judged else 1)
        report(name, again, "`comm.alltoall`", by_alltoall, 1 / 5 if judged else None)


if __name__ == "__main__":
    main()
