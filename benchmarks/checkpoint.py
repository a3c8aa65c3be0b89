"""Saving 1 GiB, against one process that calls numpy.save and syncs as dpm does."""

import os
import shutil
import tempfile
import time

import dpm
import numpy as np
from harness import report
from mpi4py import MPI

LENGTH, REPEATS = 1 << 27, 5


def save_plainly(whole: np.ndarray, folder: str) -> float:
    started = time.perf_counter()
    with open(os.path.join(folder, "draft.npy"), "wb") as file:
        np.save(file, whole)
        file.flush()
        os.fsync(file.fileno())
    os.replace(os.path.join(folder, "draft.npy"), os.path.join(folder, "plain.npy"))
    descriptor = os.open(folder, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)
    return time.perf_counter() - started


def save_by_turns(world: dpm.World, folder: str) -> tuple[list[float], list[float]]:
    """The time between two steps is a checkpoint's. Both sides delete an older copy."""
    world.array("u", LENGTH, init=lambda start, stop: world.rng(1).random(stop - start))
    whole = world.rng(2).random(LENGTH * (world.rank == 0))
    ours, plain, ended = [], [], 0.0
    for step in world.steps(REPEATS + 3):
        ours += [time.perf_counter() - ended] * (step > 2)
        if world.rank == 0:
            plain += [save_plainly(whole, folder)] * (step > 2)
        waiting = world.comm.Ibarrier()
        while not waiting.Test():
            time.sleep(1e-3)
        ended = time.perf_counter()
    return ours, plain


def main() -> None:
    comm = MPI.COMM_WORLD
    folder = comm.bcast(tempfile.mkdtemp(dir="/var/tmp") if comm.rank == 0 else None)
    ours, plain = dpm.run(
        save_by_turns, folder, checkpoint=folder, checkpoint_every=1, result="all"
    )
    if comm.rank == 0:
        shutil.rmtree(folder)
    report("a checkpoint of 1 GiB", ours, "`numpy.save` and `fsync`", plain, 1.5)


if __name__ == "__main__":
    main()
