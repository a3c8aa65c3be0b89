"""Moving from 2 members on one test host to 4 on two others, against a plain relaunch.

A stop runs from the last old member's last step until the last new member has its data and begins
one, by the wall clock that the test hosts share. The baseline's files stay in the page cache.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import dpm
import numpy as np
from harness import mpiexec, report

REPEATS = 5
SELF = os.path.abspath(__file__)
HOSTS = Path(SELF).parent.parent / "tests/hosts.sh"
DPM = [sys.executable, "-m", "dpm"]
NEW_HOSTS = "host1:2,host2:2"


def note(moment: str, at: float) -> None:
    os.write(1, f"{moment} {at}\n".encode())


def save(length: int) -> None:
    from mpi4py import MPI

    block = np.ones(length // 2)
    MPI.COMM_WORLD.Barrier()
    note("stopped", time.time())
    np.save(f"{MPI.COMM_WORLD.rank}.npy", block)


def load(length: int) -> None:
    from mpi4py import MPI

    half, quarter = divmod(MPI.COMM_WORLD.rank, 2)
    header = os.path.getsize(f"{half}.npy") - length // 2 * 8
    np.fromfile(f"{half}.npy", count=length // 4, offset=header + quarter * length // 4 * 8)
    MPI.COMM_WORLD.Barrier()
    note("resumed", time.time())


def compute(length: int) -> None:
    def work(world: dpm.World) -> None:
        world.array("u", length, init=lambda start, stop: np.broadcast_to(1.0, stop - start))
        for step in world.steps():
            if world.generation:
                return note("resumed", time.time())
            if step == 0 and world.rank == 0:
                note("running", 0)
            time.sleep(1e-3)
            world.context[:] = [time.time()]

    ended_at = [0.0]
    try:
        dpm.run(work, context=ended_at)
    finally:
        note("stopped", *ended_at)
    time.sleep(1)  # so that the job is there when `dpm resize` gets its answer


def stop_in(output: str) -> float:
    moments = dict(
        sorted((moment, float(at)) for moment, at in map(str.split, output.splitlines()))
    )
    return moments["resumed"] - moments["stopped"]  # the latest of each


def hand_over(length: int, flags: list[str]) -> float:
    command = [*DPM, "run", "-n", "2", "--name", "moved", *flags, SELF, "compute", str(length)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        assert job.stdout and job.stdout.readline()
        move = [*DPM, "resize", "moved", "--hosts", NEW_HOSTS]
        subprocess.run(move, check=True, stdout=subprocess.DEVNULL)
        return stop_in(job.stdout.read())


def relaunch(length: int) -> float:
    saving = [*mpiexec(2), sys.executable, SELF, "save", str(length)]
    loading = [*mpiexec(4), "--host", NEW_HOSTS, sys.executable, SELF, "load", str(length)]
    return stop_in("".join(subprocess.check_output(it, text=True) for it in (saving, loading)))


def compare(label: str, length: int, most: float) -> None:
    by_tcp, by_folder, theirs = [], [], []
    for _ in range(REPEATS):
        with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
            os.chdir(folder)
            os.environ["DPM_DIR"] = folder
            by_tcp.append(hand_over(length, ["--listen", "host0"]))
            by_folder.append(hand_over(length, ["--listen", "off"]))
            theirs.append(relaunch(length))
    report(f"a handover of {label}, by TCP", by_tcp, "save, stop and relaunch", theirs, most)
    report(f"a handover of {label}, by a folder", by_folder, "the same", theirs, most)


def on_hosts() -> None:
    os.environ.pop("OMPI_MCA_oob_tcp_if_include", None)
    compare("32 KiB", 2**12, 1 / 50)
    compare("512 MiB", 2**26, 1 / 8)


if __name__ == "__main__" and sys.argv[1:]:
    globals()[sys.argv[1]](*map(int, sys.argv[2:]))
elif __name__ == "__main__":
    subprocess.run([HOSTS, sys.executable, SELF, "on_hosts"], check=True)
