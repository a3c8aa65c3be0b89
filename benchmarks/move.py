"""Moving a 1 GiB array from 2 members to 4, against a hand-written Alltoallv, and a tenth."""

import time
from collections.abc import Callable

import dpm
import numpy as np
from harness import report
from mpi4py import MPI

LENGTH = 2**27
REPEATS = 5


def best(measure: Callable[..., float], *args: object) -> float:
    """A virtual machine gives idle memory to its host, and takes far longer to get that back."""
    return min(measure(*args) for _ in range(3))


def by_hand(comm: MPI.Intracomm, is_ready: bool) -> float:
    quarter = LENGTH // 4
    old = np.ones(2 * quarter if comm.rank < 2 else 0)
    sent = [quarter * (comm.rank == peer // 2) for peer in range(4)]
    received = [quarter * (peer == comm.rank // 2) for peer in range(4)]
    new = np.ones(quarter * is_ready)
    comm.Barrier()
    started = time.perf_counter()
    new = new if is_ready else np.empty(quarter)
    comm.Alltoallv([old, sent], [new, received])
    del old
    return comm.allreduce(time.perf_counter() - started, MPI.MAX)


def plain_copy(comm: MPI.Intracomm) -> float:
    """All four copy a quarter each, within their own memory."""
    old, new = np.ones(LENGTH // 4), np.ones(LENGTH // 4)
    comm.Barrier()
    started = time.perf_counter()
    np.copyto(new, old)
    ended = time.perf_counter()
    return comm.allreduce(ended, MPI.MAX) - comm.allreduce(started, MPI.MIN)


def by_dpm(world: dpm.World, length: int, wait: bool) -> float:
    world.array("u", length, init=lambda start, stop: np.broadcast_to(1.0, stop - start))
    for step in world.steps():
        if world.size == 4:
            break
        time.sleep(0.005)
        if step == 3:
            world.resize(4, wait=wait)
    return world.history[0].pause


def grow(length: int, wait: bool = False) -> float:
    return dpm.run(by_dpm, length, wait, size=2, result="all")


def main() -> None:
    ours, at_once, theirs, readies, copies = [], [], [], [], []
    for _ in range(REPEATS):
        ours.append(best(grow, LENGTH))
        at_once.append(best(grow, LENGTH, True))
        theirs.append(best(by_hand, MPI.COMM_WORLD, False))
        readies.append(best(by_hand, MPI.COMM_WORLD, True))
        copies.append(best(plain_copy, MPI.COMM_WORLD))
    report("grow 2 → 4 with 1 GiB", ours, "a plain copy into ready memory", copies, 1)
    report("grow 2 → 4 with 1 GiB", ours, "Alltoallv", theirs, None)
    report("grow 2 → 4 with 1 GiB", ours, "Alltoallv into ready memory", readies, None)
    report("grow 2 → 4 with 1 GiB, at once", at_once, "Alltoallv", theirs, 1)
    tenths = [best(grow, LENGTH // 10) for _ in range(REPEATS)]
    report("grow 2 → 4 with 1 GiB", ours, "a tenth of the data", tenths, None)


if __name__ == "__main__":
    main()
