"""A resize of LAMMPS by `dpm resize`, against its own stop and start by hand.

Either is timed from the appearance of the stop file until the log of the next launch has a step
after its first. The sizes go 1, 2, 1, 2, and so on. It needs DPM_MPI=applications.
"""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from harness import mpiexec, report

EXAMPLE = Path(__file__).resolve().parent.parent / "examples/lammps"
LMP = ["lmp", "-in", "melt.lmp", "-var", "steps", "100000000", "-screen", "none"]
DPM = [sys.executable, "-m", "dpm"]
SIZES = [2, 1] * 2
ROUNDS = 3


def wait_for(condition: Callable[[], object]) -> float:
    deadline = time.monotonic() + 60
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("LAMMPS did not get there within a minute")
        time.sleep(0.002)
    return time.monotonic()


def is_computing_on(size: int) -> bool:
    with contextlib.suppress(FileNotFoundError):
        log = Path("log.lammps").read_text()
        grid = re.search(r"(\d+) by (\d+) by (\d+) MPI", log)
        has_steps = len(re.findall(r"(?m)^ +\d+ +[\d.]+ +-", log)) > 1
        return bool(grid and int(grid[1]) * int(grid[2]) * int(grid[3]) == size and has_steps)
    return False


def by_hand() -> list[float]:
    def stop(job: subprocess.Popen[bytes]) -> None:
        Path("STOP").touch()
        job.wait()
        Path("STOP").unlink()

    job, times = subprocess.Popen([*mpiexec(1), *LMP]), []
    try:
        wait_for(lambda: is_computing_on(1))
        for size in SIZES:
            time.sleep(0.5)
            asked = time.monotonic()
            stop(job)
            job = subprocess.Popen([*mpiexec(size), *LMP])
            times.append(wait_for(lambda size=size: is_computing_on(size)) - asked)
    finally:
        stop(job)
    return times


def by_dpm() -> list[float]:
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    name, times = f"lammps-{os.getpid()}", []
    job = subprocess.Popen([*DPM, "run", "--name", name, "--app", "lammps", *LMP], **quiet)
    try:
        wait_for(lambda: is_computing_on(1))
        for size in SIZES:
            time.sleep(0.5)
            with subprocess.Popen([*DPM, "resize", name, str(size)], **quiet):
                asked = wait_for(Path("STOP").exists)
                times.append(wait_for(lambda size=size: is_computing_on(size)) - asked)
    finally:
        job.terminate()
        job.wait()
    return times


def in_new_folder(measure: Callable[[], list[float]]) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(shutil.copytree(EXAMPLE, folder, dirs_exist_ok=True))
        return measure()


def main() -> None:
    if not shutil.which("lmp"):
        print("The resize of LAMMPS is left out: it needs DPM_MPI=applications", file=sys.stderr)
        return
    os.environ["OMP_NUM_THREADS"] = "1"
    ours, theirs = [], []
    for _ in range(ROUNDS):
        theirs += in_new_folder(by_hand)
        ours += in_new_folder(by_dpm)
    report("a resize of LAMMPS", ours, "its own stop and start, by hand", theirs, 1.1)


if __name__ == "__main__":
    main()
