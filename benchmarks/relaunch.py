"""Growing from 2 to 4, against saving, stopping and launching again at the new size.

The saved blocks are not synced, so they stay in the page cache.
"""

import os
import subprocess
import sys
import tempfile
import time

import dpm
import numpy as np
from harness import mpiexec, report

REPEATS = 5


def save(length: int) -> None:
    from mpi4py import MPI

    block = np.ones(length // 2)
    MPI.COMM_WORLD.Barrier()
    if MPI.COMM_WORLD.rank == 0:
        print(time.monotonic())
    np.save(f"{MPI.COMM_WORLD.rank}.npy", block)


def load(length: int) -> None:
    from mpi4py import MPI

    half, quarter = divmod(MPI.COMM_WORLD.rank, 2)
    header = os.path.getsize(f"{half}.npy") - length // 2 * 8
    np.fromfile(f"{half}.npy", count=length // 4, offset=header + quarter * length // 4 * 8)
    MPI.COMM_WORLD.Barrier()
    if MPI.COMM_WORLD.rank == 0:
        print(time.monotonic())


def resize(length: int) -> None:
    from move import by_dpm

    if pause := dpm.run(by_dpm, length, False, size=2):
        print(pause)


def launch(part: str, ranks: int, length: int, folder: str) -> float:
    command = [*mpiexec(ranks), sys.executable, os.path.abspath(__file__), part, str(length)]
    return float(subprocess.check_output(command, cwd=folder))


def compare(label: str, length: int, most: float | None) -> None:
    ours, theirs = [], []
    for _ in range(REPEATS):
        with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
            ours.append(launch("resize", 4, length, folder))
            stopped = launch("save", 2, length, folder)
            theirs.append(launch("load", 4, length, folder) - stopped)
    report(f"grow 2 → 4 with {label}", ours, "save, stop and relaunch", theirs, most)


if __name__ == "__main__" and sys.argv[1:]:
    globals()[sys.argv[1]](int(sys.argv[2]))
elif __name__ == "__main__":
    compare("32 KiB", 2**12, None)
    compare("1 GiB", 2**27, 1 / 8)
