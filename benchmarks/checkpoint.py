"""Saving 1 GiB, or many small arrays, against one process that has NumPy save them and syncs."""

import glob
import os
import shutil
import tempfile
import time

import dpm
import numpy as np
from harness import report
from mpi4py import MPI

REPEATS = 5


def save_plainly(arrays: list[np.ndarray], folder: str) -> float:
    started = time.perf_counter()
    with open(os.path.join(folder, "draft.npy"), "wb") as file:
        for whole in arrays:
            np.save(file, whole)
        file.flush()
        os.fsync(file.fileno())
    os.replace(os.path.join(folder, "draft.npy"), os.path.join(folder, "plain.npy"))
    descriptor = os.open(folder, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)
    return time.perf_counter() - started


def save_by_turns(world: dpm.World, folder: str, count: int, length: int) -> list[list[float]]:
    """The time between two steps is a checkpoint's stop. Both sides delete an older copy."""
    for number in range(count):
        world.array(f"u{number}", length, init=lambda a, b: world.rng(1).random(b - a))
    whole = world.cached(
        "whole", lambda: [*world.rng(2).random((count, length * (world.rank == 0)))]
    )
    stops, wholes, plain, ended = [], [], [], 0.0
    for step in world.steps(REPEATS + 3):
        stops.append(world.comm.allreduce(time.perf_counter() - ended, MPI.MAX))
        while step and not os.path.isdir(os.path.join(folder, f"dpm-{step:06}")):
            time.sleep(1e-3)
        while glob.glob(f"dpm-{step - 2:06}*", root_dir=folder):
            time.sleep(1e-3)
        wholes.append(time.perf_counter() - ended)
        if world.rank == 0:
            plain.append(save_plainly(whole, folder))
        waiting = world.comm.Ibarrier()
        while not waiting.Test():
            time.sleep(1e-3)
        ended = time.perf_counter()
    return [stops[3:], wholes[3:], plain[3:]]


def compare(title: str, count: int, length: int, *targets: float | None) -> None:
    comm = MPI.COMM_WORLD
    folder = comm.bcast(tempfile.mkdtemp(dir="/var/tmp") if comm.rank == 0 else None)
    stops, wholes, plain = dpm.run(
        save_by_turns, folder, count, length, checkpoint=folder, checkpoint_every=1, result="all"
    )
    if comm.rank == 0:
        shutil.rmtree(folder)
    baseline = "`numpy.save` and `fsync`", plain
    report(f"the stop for a checkpoint of {title}", stops, *baseline, targets[0])
    report(f"the time until it is whole, {title}", wholes, *baseline, targets[1])


if __name__ == "__main__":
    compare("1 GiB", 1, 1 << 27, 0.15, 1.5)
    compare("300 small arrays", 300, 4096, 1, None)
