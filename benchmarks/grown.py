"""The program's own messages on 2 members after a grow by spawning, against 2 from the launch.

The two kinds of job are launched in turns, and each counts with the best of its rounds.
"""

import json
import subprocess
import sys
from collections.abc import Callable

import dpm
import numpy as np
from harness import mpiexec, report, seconds_each

LAUNCHES, ROUNDS = 7, 15
TARGETS = {"`Allreduce` of a double": 1.2, "a CG step of 64 by 64": 1.05}


def conjugate_gradients(world: dpm.World, n: int) -> Callable[[], None]:
    """Return a step for Poisson's equation, which starts over before it has converged."""
    direction = world.array("direction", (n, n), halo=1)
    padded, p = direction.padded, direction.local[:, 1:-1]
    x, r, product = (np.zeros(p.shape) for _ in range(3))
    total, squares = np.zeros(1), 0.0

    def dot(a: np.ndarray, b: np.ndarray) -> float:
        world.comm.Allreduce(np.array(np.einsum("ij,ij", a, b)), total)
        return total[0]

    def step() -> None:
        nonlocal squares
        if squares < 1e-12:
            x[:], r[:], p[:] = 0, 1, 1
            squares = dot(r, r)
        direction.update_halo()
        product[:] = 4 * p - padded[:-2, 1:-1] - padded[2:, 1:-1]
        product[:] -= padded[1:-1, :-2] + padded[1:-1, 2:]
        length = squares / dot(p, product)
        x[:] += length * p
        r[:] -= length * product
        squares, before = dot(r, r), squares
        p[:] = r + squares / before * p

    return step


def swap(world: dpm.World, size: int) -> Callable[[], None]:
    sent, received = np.ones(size, np.uint8), np.ones(size, np.uint8)
    return lambda: world.comm.Sendrecv(sent, 1 - world.rank, recvbuf=received)


def measure(world: dpm.World) -> dict[str, float]:
    comm, one, total = world.comm, np.ones(1), np.ones(1)
    calls = {
        "`Allreduce` of a double": (lambda: comm.Allreduce(one, total), 2000),
        "a CG step of 64 by 64": (conjugate_gradients(world, 64), 200),
        "`Sendrecv` of 1 KiB": (swap(world, 1 << 10), 1000),
        "`Sendrecv` of 32 KiB": (swap(world, 32 << 10), 300),
        "`Sendrecv` of 8 MiB": (swap(world, 8 << 20), 3),
    }
    return {
        name: min(seconds_each(comm, call, repeats) for _ in range(ROUNDS))
        for name, (call, repeats) in calls.items()
    }


def launch(ranks: int) -> dict[str, float]:
    command = [*mpiexec(ranks), "--bind-to", "none", sys.executable, __file__, "job"]
    return json.loads(subprocess.check_output(command, timeout=100))


if __name__ == "__main__":
    if sys.argv[1:]:
        if seconds := dpm.run(measure, size=2):
            print(json.dumps(seconds))
    else:
        grown, launched = zip(*[(launch(1), launch(2)) for _ in range(LAUNCHES)], strict=True)
        for name in grown[0]:
            ours, theirs = ([each[name] for each in jobs] for jobs in (grown, launched))
            report(f"after a grow, {name}", ours, "2 from the launch", theirs, TARGETS.get(name))
