"""What it costs to check that a resize keeps the answer, against the same run without the check.

Pauses are timed as in pause.py. Grows with and without the check take turns.
"""

import statistics
import time

import dpm
import numpy as np
from harness import report
from mpi4py import MPI

GIB = 1 << 30


def alternate(
    world: dpm.World, table: list[object], sizes: tuple[int, int], repeats: int
) -> list[float]:
    """Return the pause of each grow. Every second one is not checked."""
    world.array("u", (256, 16), halo=1)
    s = world.state(pauses=[], size=world.size)
    own = world.cached("times", lambda: {"ended": 0.0})
    if world.generation % 4 >= 2:
        world._entry.end_inspection()
    if isinstance(table[0], str):
        assert s.size  # a set-up that reads declared data is rehearsed
    for _ in world.steps():
        began = time.monotonic()
        if s.size != world.size:
            began, ended = map(max, zip(*world.comm.allgather((began, own["ended"])), strict=True))
            s.pauses += [began - ended] * (world.size > s.size)
            s.size = world.size
            if len(s.pauses) == 2 * repeats:
                return s.pauses
            time.sleep(0.05)  # for the parked to fall asleep
        time.sleep(0.005)
        world.comm.Barrier()
        own["ended"] = time.monotonic()
        world.resize(sum(sizes) - world.size)
    raise AssertionError("the loop is endless")


def measure(table: object, sizes: tuple[int, int], repeats: int) -> tuple[list[float], list[float]]:
    pauses = dpm.run(alternate, [table], sizes, repeats, size=sizes[0], result="all")
    return pauses[0::2], pauses[1::2]


def time_copy(source: np.ndarray, target: np.ndarray) -> float:
    started = time.monotonic()
    np.copyto(target, source)
    return time.monotonic() - started


def main() -> None:
    size = MPI.COMM_WORLD.size
    sizes = size // 2, size
    checked, unchecked = measure(None, sizes, 60)
    report(f"grow {sizes[0]} → {size} with 32 KiB", checked, "without the check", unchecked, 1.1)
    if size == 2:
        checked, unchecked = measure("rehearsed", sizes, 30)
        report("grow 1 → 2 with a rehearsal", checked, "without the check", unchecked, None)
        table = np.arange(GIB // 8, dtype=float)
        checked, unchecked = measure(table, sizes, 5)
        added = [pause - statistics.median(unchecked) for pause in checked]
        copies = dpm.run(lambda _: time_copies(table), size=1, result="all")
        report("the pause added by 1 GiB of constants", added, "a memcpy of them", copies, 1)


def time_copies(table: np.ndarray) -> list[float]:
    target = table.copy()
    return [time_copy(table, target) for _ in range(5)]


if __name__ == "__main__":
    main()
