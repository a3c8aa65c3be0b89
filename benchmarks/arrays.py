"""The pause of a grow with 1,000 small arrays or 100,000 records, against the same by hand."""

import time

import dpm
import numpy as np
from harness import report, seconds_each
from mpi4py import MPI

LENGTH, RECORDS, REPEATS = 1024, 100_000, 21


def by_hand(comm: MPI.Intracomm, count: int) -> float:
    quarter = LENGTH // 4
    arrays = [np.ones(2 * quarter * (comm.rank < 2)) for _ in range(count)]
    sent = [quarter * (comm.rank == peer // 2) for peer in range(4)]
    received = [quarter * (peer == comm.rank // 2) for peer in range(4)]
    comm.Barrier()
    started = time.perf_counter()
    for index, old in enumerate(arrays):
        arrays[index] = np.empty(quarter)
        comm.Alltoallv([old, sent], [arrays[index], received])
    return comm.allreduce(time.perf_counter() - started, MPI.MAX)


def declare(world: dpm.World, count: int) -> float:
    for name in range(count):
        world.array(str(name), LENGTH, init=lambda start, stop: np.ones(stop - start))
    for _ in world.steps(2):
        pass
    return world.history[0].pause


def grow(count: int) -> float:
    return dpm.run(declare, count, size=2, schedule={1: 4}, result="all")


def make_records() -> list[tuple[int, float]]:
    return [(step, step / 2) for step in range(RECORDS)]


def keep_records(world: dpm.World) -> float:
    world.state(log=[] if world.history else make_records())
    for _ in world.steps(2):
        pass
    return world.history[0].pause


def compare_records(comm: MPI.Intracomm) -> None:
    records, ours, theirs = make_records(), [], []
    for _ in range(7):
        ours.append(dpm.run(keep_records, size=2, schedule={1: 4}, result="all"))
        theirs.append(seconds_each(comm, lambda: comm.bcast(records), 1))
    report("grow 2 → 4 with 100,000 tuples in `state`", ours, "`comm.bcast`", theirs, None)


if __name__ == "__main__":
    turns = [(grow(1000), by_hand(MPI.COMM_WORLD, 1000), grow(100)) for _ in range(REPEATS)]
    many, theirs, few = zip(*turns, strict=True)
    report("grow 2 → 4 with 1,000 arrays of 8 KiB", many, "an Alltoallv for each", theirs, None)
    report("grow 2 → 4 with 1,000 arrays of 8 KiB", many, "100 arrays", few, 10)
    compare_records(MPI.COMM_WORLD)
