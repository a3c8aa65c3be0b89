"""What each process sends as the job gets larger, which says more than time does with few cores.

The world goes from half of the processes to all and back, with 1 KiB for each process.
"""

import ctypes
import json
import os
import subprocess
import sys
import tempfile

import dpm
import numpy as np
from harness import mpiexec, report

SIZES = 2, 4, 16, 64
PHASES = "a run", "a vote", "a grow", "a shrink"
SETTINGS = {"OMPI_MCA_pml": "ob1,monitoring", "OMPI_MCA_pml_monitoring_enable": "1"}
SETTINGS["UCX_MEM_MMAP_HOOK_MODE"] = "none"  # as dpm has it with ob1


def count(path: str) -> None:
    from mpi4py import MPI

    library, comm = ctypes.CDLL(path), MPI.COMM_WORLD
    library.count_sent.restype = ctypes.c_longlong
    if not library.start_counting():
        return

    def sent() -> np.ndarray:
        return np.array([library.count_sent(0), library.count_sent(1)])

    def work(world: dpm.World, steps: int, votes: int) -> None:
        world.array("u", (128 * world.context,), halo=1)
        for _ in world.steps(steps):
            for _ in range(votes):
                world.grow(0)

    def cost(size: int, schedule: dict[int, int], votes: int = 0) -> np.ndarray:
        before = sent()
        dpm.run(work, 2, votes, size=size, schedule=schedule, context=comm.size)
        return sent() - before

    whole, half = comm.size, comm.size // 2
    cost(whole, {})  # first uses cost more
    plain, from_half = cost(whole, {}), cost(half, {})
    costs = plain, (cost(whole, {}, 100) - plain) // 200, cost(half, {1: whole}) - from_half
    everyone = comm.gather([*costs, cost(whole, {1: half}) - plain])
    if everyone:
        print(json.dumps([np.median(everyone, 0).tolist(), np.max(everyone, 0).tolist()]))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        library, source = os.path.join(folder, "traffic.so"), __file__.removesuffix("py") + "c"
        mpicc = os.environ.get("MPICC", "mpicc")
        subprocess.run([mpicc, "-shared", "-fPIC", source, "-o", library], check=True)
        outputs = []
        for size in SIZES:
            command = [*mpiexec(size), sys.executable, __file__, library]
            outputs.append(subprocess.check_output(command, env=os.environ | SETTINGS))
            if not outputs[-1]:  # Debian's Open MPI 4.1 keeps no counts
                return
    counts = np.array([json.loads(output) for output in outputs])
    for phase, title in enumerate(PHASES):
        for what, who, unit in (0, 0, ""), (0, 1, ""), (1, 1, "B"):
            *fewer, most = counts[:, who, phase, what]
            name = f"{title}: {'bytes' if what else 'messages'}"
            name += f" from the {'busiest' if who else 'median'} of {SIZES[-1]}"
            series = ", ".join(f"{n:,.0f} of {p}" for p, n in zip(SIZES[:-2], fewer, strict=False))
            report(name, [most], f"of {SIZES[-2]} ({series})", fewer[-1:], None, unit)


if __name__ == "__main__":
    count(sys.argv[1]) if sys.argv[1:] else main()
