"""Splitting 256³ doubles anew, against a hand-written Alltoallw and mpi4py-fft's transfer.

A grow is timed as its whole pause, and its baseline makes its datatypes and its new block in the
time. At a fixed size all fill arrays that exist, and only dpm plans anew at each call.
"""

import math
import time
from typing import Any

import dpm
import numpy as np
from dpm._data.kinds.array import split
from harness import optional, race, report
from mpi4py import MPI

SIDE, REPEATS = 256, 21
Grid = tuple[int, int, int]  # the ranks along each axis


def find_box(grid: Grid, rank: int) -> np.ndarray:
    """The starts and the stops. Ranks beyond the grid have an empty box."""
    if rank >= math.prod(grid):
        return np.zeros((2, 3), np.int64)
    cell, sides = np.array(np.unravel_index(rank, grid)), SIDE // np.array(grid)
    return np.array([cell * sides, (cell + 1) * sides])


def shape_of(box: np.ndarray) -> list[int]:
    return (box[1] - box[0]).tolist()


class Alltoallw:
    def __init__(self, comm: MPI.Intracomm, old: list[np.ndarray], new: list[np.ndarray]) -> None:
        self.comm = comm
        self.sent = self.describe(old[comm.rank], new)
        self.received = self.describe(new[comm.rank], old)

    @staticmethod
    def describe(own: np.ndarray, others: list[np.ndarray]) -> tuple[Any, ...]:
        counts, types = [], []
        for other in others:
            start, stop = np.maximum(own[0], other[0]), np.minimum(own[1], other[1])
            counts.append(int((start < stop).all()))
            layout = shape_of(own), (stop - start).tolist(), (start - own[0]).tolist()
            types.append(MPI.DOUBLE.Create_subarray(*layout).Commit() if counts[-1] else MPI.DOUBLE)
        return counts, [0] * len(others), types

    def __call__(self, old: np.ndarray, new: np.ndarray) -> None:
        self.comm.Alltoallw([old, *self.sent], [new, *self.received])

    def free(self) -> None:
        for datatype in self.sent[2] + self.received[2]:
            datatype.free()


def grow_by_hand(comm: MPI.Intracomm) -> float:
    boxes = [[find_box(grid, rank) for rank in range(4)] for grid in ((2, 1, 1), (2, 2, 1))]
    old = np.ones(shape_of(boxes[0][comm.rank]))
    comm.Barrier()
    started = time.perf_counter()
    plan, new = Alltoallw(comm, *boxes), np.empty(shape_of(boxes[1][comm.rank]))
    plan(old, new)
    plan.free()
    del old
    return comm.allreduce(time.perf_counter() - started, MPI.MAX)


def grow_by_dpm(world: dpm.World) -> float:
    u = world.array("u", (SIDE,) * 3, axis=(0, 1, 2))
    assert u.grid == (2, world.size // 2, 1)
    list(world.steps(2))
    return world.history[0].pause


def compare(world: dpm.World, name: str, grids: tuple[Grid, Grid], fft: Any) -> None:
    """Ranks 0 and 1, and ranks 2 and 3, trade with each other, as mpi4py-fft needs."""
    boxes = [[find_box(grid, rank) for rank in range(4)] for grid in grids]
    old = world.rng(1).random(shape_of(boxes[0][world.rank]))
    new = np.empty(shape_of(boxes[1][world.rank]))

    # Python reaches dpm_redistribute's engine only through declarations, so call what they call.
    axes, job = ((SIDE, 0, False),) * 3, world._live.job
    ends = [split.Split(axes, np.swapaxes(each, 1, 2).tobytes(), -1).core for each in boxes]
    plan = Alltoallw(world.comm, *boxes)
    calls = {
        "dpm": lambda: job.move_arrays([(8, ends[0], old, ends[1], new)]),
        "Alltoallw": lambda: plan(old, new),
    }
    if fft:
        pair = world.own(world.comm.Split(world.rank // 2))
        growth = np.subtract(new.shape, old.shape)
        ends_of_fft = old.shape, int(growth.argmin()), new.shape, int(growth.argmax())
        shape = np.maximum(old.shape, new.shape).tolist()
        transfer = world.own(fft.Transfer(pair, shape, old.dtype, *ends_of_fft))
        calls["mpi4py-fft"] = lambda: transfer.forward(old, new)

    plan(old, new)
    expected = new.copy()
    for call in calls.values():
        new.fill(0)
        call()
        assert np.array_equal(new, expected)
    ours, *theirs = race(list(calls.values()), 3, REPEATS)
    for baseline, samples in zip(list(calls)[1:], theirs, strict=True):
        report(name, ours, baseline, samples, 1)
    plan.free()


def main() -> None:
    ours, theirs = [], []
    for _ in range(REPEATS):
        ours.append(dpm.run(grow_by_dpm, size=2, schedule={1: 4}, result="all"))
        theirs.append(grow_by_hand(MPI.COMM_WORLD))
    report("256³, a grow from 2 slabs to 4 pencils", ours, "Alltoallw", theirs, 1)
    fft = optional("mpi4py_fft.pencil")
    dpm.run(compare, "256³, 4 slabs → 4 pencils", ((4, 1, 1), (2, 2, 1)), fft)
    dpm.run(compare, "256³, 4 pencils turned", ((2, 2, 1), (2, 1, 2)), fft)


if __name__ == "__main__":
    main()
