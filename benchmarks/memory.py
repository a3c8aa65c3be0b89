"""How far a process's resident memory rises in a run that grows from 2 slabs to 4 pencils.

Each figure is the worst, beside its old and new blocks, of any process in any of the runs.
"""

import ctypes
import re
from collections.abc import Callable
from pathlib import Path

import dpm
import numpy as np
from harness import report
from mpi4py import MPI

SIDE, REPEATS, VALUE_BYTES = 256, 3, 10**8


def memory(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def reset_peak_memory() -> int:
    ctypes.CDLL(None).malloc_trim(0)  # memory that malloc has kept would hide a rise
    Path("/proc/self/clear_refs").write_text("5")
    return memory("VmRSS")


def find_box(world: dpm.World, layers: int) -> tuple[slice, ...]:
    across = world.size // 2
    row, column = divmod(world.rank, across)
    height, width = layers // 2, SIDE // across
    return np.s_[row * height : (row + 1) * height, column * width : (column + 1) * width, 0:SIDE]


def new_buffer(box: tuple[slice, ...]) -> np.ndarray:
    return np.ones([side.stop - side.start for side in box])


def in_dpms_blocks(world: dpm.World, layers: int) -> None:
    world.array("u", (layers, SIDE, SIDE), axis=(0, 1))
    list(world.steps(2))


def in_a_library(world: dpm.World, layers: int) -> None:
    box = find_box(world, layers)
    world.array("u", (layers, SIDE, SIDE), box=box, buffer=new_buffer(box))
    list(world.steps(2))


def in_buffers(world: dpm.World, layers: int) -> None:
    world.array("u", (layers, SIDE, SIDE), axis=(0, 1), buffer=new_buffer(find_box(world, layers)))
    list(world.steps(2))


def measure(fn: Callable[[dpm.World, int], None], layers: int) -> list[tuple[int, int]]:
    """Return each process's rise, with the bytes of its blocks."""
    comm, quarter = MPI.COMM_WORLD, layers * SIDE * SIDE * 8 // 4
    before = reset_peak_memory()
    dpm.run(fn, layers, size=2, schedule={1: 4})
    return comm.allgather((memory("VmHWM") - before, quarter * (3 if comm.rank < 2 else 1)))


def in_state(world: dpm.World) -> None:
    world.state(table=np.ones(VALUE_BYTES // 8))
    list(world.steps(2))


def in_once(world: dpm.World) -> None:
    table = world.once("table", lambda: np.ones(VALUE_BYTES // 8))
    assert [table[step] for step in world.steps(2)]


def measure_value(fn: Callable[[dpm.World], None]) -> int:
    before = reset_peak_memory()
    dpm.run(fn, size=2, schedule={1: 4})
    return MPI.COMM_WORLD.allreduce(memory("VmHWM") - before, MPI.MAX)


def main() -> None:
    dpm.run(in_dpms_blocks, 2, size=2, schedule={1: 4})  # loads what any run needs
    for what, fn, layers in [
        ("256³ doubles", in_dpms_blocks, SIDE),
        ("ten times the data", in_dpms_blocks, 10 * SIDE),
        ("256³, `box=` and `buffer=`", in_a_library, SIDE),
        ("256³, `buffer=` alone", in_buffers, SIDE),
    ]:
        pairs = (pair for _ in range(REPEATS) for pair in measure(fn, layers))
        rise, blocks = max(pairs, key=lambda pair: pair[0] / pair[1])
        report(f"memory in a grow, {what}", [rise], "the old and new blocks", [blocks], 1.1, "B")
    for kind, keeper in ("state", in_state), ("once", in_once):
        rise = max(measure_value(keeper) for _ in range(REPEATS))
        report(f"memory in a grow, 100 MB of `{kind}`", [rise], "its size", [VALUE_BYTES], 2.5, "B")


if __name__ == "__main__":
    main()
