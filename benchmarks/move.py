"""Moving a 1 GiB array from 2 members to 4, against a hand-written Alltoallv.

And how the pause and the memory grow with the data, and with the number of arrays.
"""

import re
import time
from pathlib import Path

import dpm
import numpy as np
from harness import report
from mpi4py import MPI

LENGTH = 2**27
REPEATS = 7


def memory(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def reset_peak_memory() -> int:
    Path("/proc/self/clear_refs").write_text("5")
    return memory("VmRSS")


def by_hand(comm: MPI.Intracomm) -> float:
    quarter = LENGTH // 4
    old = np.ones(2 * quarter if comm.rank < 2 else 0)
    sent = [quarter * (comm.rank == peer // 2) for peer in range(4)]
    received = [quarter * (peer == comm.rank // 2) for peer in range(4)]
    comm.Barrier()
    started = time.perf_counter()
    new = np.empty(quarter)
    comm.Alltoallv([old, sent], [new, received])
    del old
    return comm.allreduce(time.perf_counter() - started, MPI.MAX)


def by_dpm(world: dpm.World, length: int, arrays: int) -> tuple[float, int]:
    """Return the pause, and how far rank 0's memory rose above what it had with the old blocks."""
    for name in range(arrays):
        world.array(str(name), length, init=lambda start, stop: np.broadcast_to(1.0, stop - start))
    before = world.cached("memory", reset_peak_memory)
    for _ in world.steps(2):
        pass
    return world.history[0].pause, memory("VmHWM") - before


def grow(length: int, arrays: int = 1) -> tuple[float, int]:
    return dpm.run(by_dpm, length, arrays, size=2, schedule={1: 4}, result="all")


def main() -> None:
    ours, theirs = [], []
    for _ in range(REPEATS):
        ours.append(grow(LENGTH))
        theirs.append(by_hand(MPI.COMM_WORLD))
    pauses, rises = zip(*ours, strict=True)
    report("grow 2 → 4 with 1 GiB", pauses, "Alltoallv", theirs, 1)
    report("memory beyond the old block", rises, "the new block", [LENGTH * 8 / 4], 1.01, "B")

    tenths, small_rises = zip(*(grow(LENGTH // 10) for _ in range(REPEATS)), strict=True)
    report("grow 2 → 4 with 1 GiB", pauses, "a tenth of the data", tenths, None)
    report("memory beyond the old block", rises, "a tenth of the data", small_rises, None, "B")
    many, few = zip(
        *((grow(1024, 1000)[0], grow(1024, 100)[0]) for _ in range(REPEATS)), strict=True
    )
    report("grow 2 → 4 with 1,000 arrays of 8 KiB", many, "100 arrays", few, 10)


if __name__ == "__main__":
    main()
