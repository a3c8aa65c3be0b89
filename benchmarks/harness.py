"""How a benchmark reports: one JSON line for each measure, which run.py gathers in a table."""

from __future__ import annotations

import importlib
import json
import os
import sys
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import dpm  # noqa: F401 (the baselines get the same MPI settings)

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm


def mpiexec(ranks: int) -> list[str]:
    return [os.environ.get("MPIEXEC", "mpiexec"), "--oversubscribe", "-n", str(ranks)]


def report(
    name: str,
    ours: Sequence[float],
    baseline_name: str,
    baseline: Sequence[float],
    most: float | None,
    unit: str = "s",
) -> None:
    """``most`` is the target: the largest acceptable ratio of dpm's median to the baseline's."""
    if os.environ.get("OMPI_COMM_WORLD_RANK", "0") == "0":
        row = [name, list(ours), baseline_name, list(baseline), most, unit]
        print("MEASURE", json.dumps(row), flush=True)


def optional(module: str) -> Any:
    """Import a baseline's library, or else say that its comparisons are left out."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        if os.environ.get("OMPI_COMM_WORLD_RANK", "0") == "0":
            print(f"The comparisons with {module} are left out: {error}", file=sys.stderr)
        return None


def take_turns(
    calls: Sequence[Callable[[], object]], repeats: int, count: int
) -> list[list[float]]:
    """As ``race``, for a benchmark that is not launched."""

    def seconds(call: Callable[[], object]) -> float:
        started = time.perf_counter()
        for _ in range(repeats):
            call()
        return (time.perf_counter() - started) / repeats

    turns = [list(map(seconds, calls)) for _ in range(count + 1)]
    return [list(samples) for samples in zip(*turns[1:], strict=True)]


def race(calls: Sequence[Callable[[], object]], repeats: int, count: int = 15) -> list[list[float]]:
    """Time the calls in turns, so that noise hits all alike. The first turn warms up."""
    from mpi4py import MPI

    turns = [
        [seconds_each(MPI.COMM_WORLD, call, repeats) for call in calls] for _ in range(count + 1)
    ]
    return [list(samples) for samples in zip(*turns[1:], strict=True)]


def seconds_each(comm: Intracomm, call: Callable[[], object], repeats: int) -> float:
    """The mean time of a collective call on the slowest rank."""
    comm.Barrier()
    started = time.perf_counter()
    for _ in range(repeats):
        call()
    return max(comm.allgather(time.perf_counter() - started)) / repeats
