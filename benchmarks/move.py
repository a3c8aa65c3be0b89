"""Moving a 1 GiB array from 2 members to 4, against a hand-written Alltoallv, and a tenth."""

import time

import dpm
import numpy as np
from harness import report
from mpi4py import MPI

LENGTH = 2**27
REPEATS = 7


def by_hand(comm: MPI.Intracomm) -> float:
    quarter = LENGTH // 4
    old = np.ones(2 * quarter if comm.rank < 2 else 0)
    sent = [quarter * (comm.rank == peer // 2) for peer in range(4)]
    received = [quarter * (peer == comm.rank // 2) for peer in range(4)]
    comm.Barrier()
    started = time.perf_counter()
    new = np.empty(quarter)
    comm.Alltoallv([old, sent], [new, received])
    del old
    return comm.allreduce(time.perf_counter() - started, MPI.MAX)


def by_dpm(world: dpm.World, length: int) -> float:
    world.array("u", length, init=lambda start, stop: np.broadcast_to(1.0, stop - start))
    for _ in world.steps(2):
        pass
    return world.history[0].pause


def grow(length: int) -> float:
    return dpm.run(by_dpm, length, size=2, schedule={1: 4}, result="all")


def main() -> None:
    ours, theirs = [], []
    for _ in range(REPEATS):
        ours.append(grow(LENGTH))
        theirs.append(by_hand(MPI.COMM_WORLD))
    report("grow 2 → 4 with 1 GiB", ours, "Alltoallv", theirs, 1)
    tenths = [grow(LENGTH // 10) for _ in range(REPEATS)]
    report("grow 2 → 4 with 1 GiB", ours, "a tenth of the data", tenths, None)


if __name__ == "__main__":
    main()
