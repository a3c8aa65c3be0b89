"""The instructions that operations take on one rank, by valgrind. Noise does not move these."""

import gc
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import dpm
import numpy as np
from harness import mpiexec, report

REPEATS = 1000
MARK = "getpgid"  # callgrind writes its counts out at each call of this function


def counted(work: Callable[[], object]) -> None:
    work()
    gc.collect()  # or earlier work's garbage is counted
    os.getpgid(0)
    work()
    os.getpgid(0)


def steps(world: dpm.World, count: int, has_halo: bool) -> None:
    u = world.array("u", 64, halo=1, periodic=True)
    for _ in world.steps(count):
        if has_halo:
            u.update_halo()


def run_all() -> None:
    from mpi4py import MPI

    comm, one, payloads = MPI.COMM_WORLD, np.ones(1), {0: np.ones(128)}
    counted(lambda: [comm.Allreduce(MPI.IN_PLACE, one) for _ in range(REPEATS)])
    counted(lambda: dpm.run(steps, 1, False))
    counted(lambda: dpm.run(steps, 1 + 100 * REPEATS, False))
    counted(lambda: dpm.run(steps, 1 + 10 * REPEATS, True))
    counted(lambda: [dpm.exchange(payloads, comm) for _ in range(REPEATS)])


def main() -> None:
    if not shutil.which("valgrind"):
        print("The counts of instructions are left out: they need valgrind", file=sys.stderr)
        return
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-q", "--tool=callgrind", f"--dump-before={MARK}", "--callgrind-out-file=counts"]
        program = [sys.executable, os.path.abspath(__file__), "count"]
        environment = os.environ | {"PYTHONHASHSEED": "0"}
        command = [*mpiexec(1), "valgrind", *flags, *program]
        subprocess.run(command, cwd=folder, env=environment, check=True)
        dumps = sorted(Path(folder).glob("counts.*"), key=lambda path: int(path.suffix[1:]))
        totals = [int(re.findall(r"(?m)^totals: (\d+)", path.read_text())[0]) for path in dumps]
    reductions, run, with_steps, with_halos, exchanges = totals[-9::2]
    for name, count in [
        ("a run of one step", run),
        ("a step", (with_steps - run) / (100 * REPEATS)),
        ("a step with a halo update", (with_halos - run) / (10 * REPEATS)),
        ("an exchange of 1 KiB", exchanges / REPEATS),
    ]:
        baseline = "mpi4py Allreduce", [reductions / REPEATS]
        report(f"instructions in {name}", [count], *baseline, None, "")


if __name__ == "__main__":
    run_all() if sys.argv[1:] else main()
