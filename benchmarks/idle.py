"""What dpm costs while nothing changes: a step, and a parked process."""

import time

import dpm
import numpy as np
from harness import report
from mpi4py import MPI

STEPS = 200_000


def time_steps(world: dpm.World) -> tuple[list[float], list[float]]:
    steps, reductions = [], []
    allreduce, one, total = world.comm.Allreduce, np.ones(1), np.empty(1)
    for repeat in range(9):
        started = time.perf_counter()
        for _ in world.steps(STEPS, name=str(repeat)):
            pass
        between = time.perf_counter()
        for _ in range(STEPS):
            allreduce(one, total)
        steps.append((between - started) / STEPS)
        reductions.append((time.perf_counter() - between) / STEPS)
    return steps, reductions


def main() -> None:
    steps, reductions = dpm.run(time_steps, result="all")
    report("a step with no resize", steps, "mpi4py Allreduce", reductions, 1 / 4)

    used, passed = [], []
    for _ in range(3):
        cpu, wall = time.process_time(), time.perf_counter()
        dpm.run(lambda world: time.sleep(5), size=1)
        used.append(MPI.COMM_WORLD.bcast(time.process_time() - cpu, root=1))
        passed.append(time.perf_counter() - wall)
    report("CPU time of a parked process", used, "the time it was parked", passed, 1 / 100)


if __name__ == "__main__":
    main()
