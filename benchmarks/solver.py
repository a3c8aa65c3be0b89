"""A heat solver of fixed size in dpm, against the same in plain mpi4py. Both are timed whole."""

import random
from collections.abc import Callable

import dpm
import numpy as np
from harness import race, report
from mpi4py import MPI


def relax(p: np.ndarray, scratch: np.ndarray) -> None:
    np.add(p[:-2, 1:-1], p[2:, 1:-1], out=scratch)
    scratch += p[1:-1, :-2]
    scratch += p[1:-1, 2:]
    np.multiply(scratch, 0.25, out=p[1:-1, 1:-1])


def in_dpm(world: dpm.World, n: int, steps: int) -> None:
    u = world.array("u", (n, n), halo=1, init=lambda start, stop: np.ones((stop - start, n)))
    scratch = np.empty((u.stop - u.start, n - 2))
    for _ in world.steps(steps):
        u.update_halo()
        relax(u.padded, scratch)


def in_mpi4py(comm: MPI.Intracomm, n: int, steps: int) -> None:
    rows = n // comm.size
    p, scratch = np.zeros((rows + 2, n)), np.empty((rows, n - 2))
    p[1:-1] = np.ones((rows, n))
    requests = []
    for peer, edge, ghost in ((comm.rank - 1, 1, 0), (comm.rank + 1, -2, -1)):
        if 0 <= peer < comm.size:
            requests += [comm.Recv_init(p[ghost], peer), comm.Send_init(p[edge], peer)]
    for _ in range(steps):
        MPI.Prequest.Startall(requests)
        MPI.Request.Waitall(requests)
        relax(p, scratch)
    for request in requests:
        request.Free()


def elsewhere(call: Callable[[], object]) -> Callable[[], object]:
    """Where in memory the arrays lie changes the time by more than dpm does, so vary that."""

    def shifted() -> None:
        held = np.empty(random.randrange(1 << 14, 1 << 19))
        call()
        del held

    return shifted


def compare(n: int, steps: int, most: float | None) -> None:
    calls = lambda: dpm.run(in_dpm, n, steps), lambda: in_mpi4py(MPI.COMM_WORLD, n, steps)
    ours, plain = race([elsewhere(call) for call in calls], 1, 31)
    report(f"heat, {steps:,} steps of {n} by {n}", ours, "plain mpi4py", plain, most)


if __name__ == "__main__":
    random.seed(1)
    compare(512, 1000, 1.01)
    compare(64, 5000, 1.02)
