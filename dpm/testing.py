"""Checking that a function gives the same answer however the job is resized."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from dpm._base import current, payloads
from dpm._base.errors import UsageError
from dpm._data.kinds.array import Blocks
from dpm._run.call import run
from dpm._world.world import World

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

__all__ = ["check_elastic"]


def _observed(world: World, fn: Callable[..., Any], *args: Any) -> tuple[Any, dict[str, int], int]:
    """Also return each loop's number of steps, and the largest size that the arrays allow."""
    value, store = fn(world, *args), world._entry.store
    limits = [block.spec.most_members for block in store.data[Blocks].values()]
    steps = {name: loop.next_step for name, loop in store.loops.items()}
    return value, steps, min((limit for limit in limits if limit), default=world.size + 1)


def _difference(a: Any, b: Any, rtol: float, where: str) -> str | None:
    parts: list[tuple[Any, Any, str]]
    if isinstance(a, dict) and isinstance(b, dict) and a.keys() == b.keys():
        parts = [(a[key], b[key], f"{where}[{key!r}]") for key in a]
    elif isinstance(a, (list, tuple)) and isinstance(b, (list, tuple)) and len(a) == len(b):
        parts = [(x, y, f"{where}[{i}]") for i, (x, y) in enumerate(zip(a, b, strict=True))]
    elif payloads.same(a, b) or _close(a, b, rtol):
        return None
    else:
        return f"{where} is {a!r:.400} at a fixed size, but {b!r:.400} with resizes"
    return next(filter(None, (_difference(x, y, rtol, part) for x, y, part in parts)), None)


def _close(a: Any, b: Any, rtol: float) -> bool:
    floats = (float, complex, np.inexact, np.ndarray)
    if not (isinstance(a, floats) and isinstance(b, floats)) or np.shape(a) != np.shape(b):
        return False
    a, b = np.asarray(a), np.asarray(b)
    if a.dtype.kind not in "fc" or b.dtype.kind not in "fc":
        return False
    scale = np.abs(a[np.isfinite(a)]).max(initial=0)
    return np.allclose(b, a, rtol=0, atol=rtol * scale, equal_nan=True)


def check_elastic(
    fn: Callable[..., Any], *args: Any, comm: Intracomm | None = None, rtol: float = 1e-9
) -> None:
    """Run ``fn`` at a fixed size, and again with resizes at odd and even steps.

    Raises ``AssertionError`` if the results differ. Sums round differently at different sizes,
    so floats may differ by ``rtol`` times the largest magnitude in their array. Collective.
    """
    comm = current.resolve(comm)
    options: dict[str, Any] = {"comm": comm, "result": "all", "progress": False}
    expected, loops, most = run(_observed, fn, *args, **options)
    if expected is None:
        raise UsageError("check_elastic needs a function whose rank 0 returns a result to compare")
    if not any(loops.values()) or most < 2:
        raise UsageError("check_elastic needs a function that has world.steps() and can resize")

    # One more than the launch, so that a spawned process takes part too.
    large, small = min(comm.size + 1, most), max(comm.size // 2, 1)
    schedule, size = {}, comm.size
    for name, count in loops.items():
        chosen = {min(1, count - 1), 2, count // 2, count // 2 + 1}
        for step in sorted(step for step in chosen if 0 <= step < count):
            size = schedule[name, step] = small if size == large else large
    resized, _, _ = run(_observed, fn, *args, schedule=schedule, leavers="park", **options)
    if difference := _difference(expected, resized, rtol, "the result"):
        raise AssertionError(
            f"{difference}. The resizes were {schedule}. A resize enters the function again, so "
            "plain variables start again: keep them in world.state, world.tally or world.array. "
            "Code before the loop runs again: fill data by init= or world.once. Random numbers "
            "are the same at every size only by world.rng(seed, key), with a key for each piece "
            "of work"
        )
