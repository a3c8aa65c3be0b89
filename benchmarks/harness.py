"""How a benchmark reports: one JSON line for each measure, which run.py gathers in a table."""

import json
import time
from collections.abc import Callable, Sequence

import dpm  # noqa: F401 (the baselines get the same MPI settings)
from mpi4py import MPI


def report(
    name: str,
    ours: Sequence[float],
    baseline_name: str,
    baseline: Sequence[float],
    most: float | None,
    unit: str = "s",
) -> None:
    """``most`` is the target: the largest acceptable ratio of dpm's median to the baseline's."""
    if MPI.COMM_WORLD.rank == 0:
        row = [name, list(ours), baseline_name, list(baseline), most, unit]
        print("MEASURE", json.dumps(row), flush=True)


def seconds_each(comm: MPI.Intracomm, call: Callable[[], object], repeats: int) -> float:
    """The mean time of a collective call on the slowest rank."""
    comm.Barrier()
    started = time.perf_counter()
    for _ in range(repeats):
        call()
    return comm.allreduce(time.perf_counter() - started, MPI.MAX) / repeats
