"""``dpm.run``: checking the call, and starting the job."""

from __future__ import annotations

import pickle
import warnings
import zlib
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from . import _checks, _core, _current, _payloads, _program, _progress, _scan, _watchdog
from ._errors import UsageError
from ._participant import Participant
from ._store import Store

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_LEAVERS = ("auto", "park", "exit")  # in the order of dpm_leavers


class _Options(NamedTuple):
    function: str
    arguments: int
    size: int
    schedule: dict[tuple[str, int], int]
    reserve: int
    leavers: str
    keep_root: bool
    result: str


def _choice(value: Any, what: str, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{what} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def _parse_schedule(schedule: Any) -> dict[tuple[str, int], int]:
    if schedule is None:
        return {}
    if not isinstance(schedule, Mapping):
        raise TypeError(f"schedule must be a dict from step to size, not {schedule!r}")
    parsed = {}
    for key, size in schedule.items():
        loop, step = key if isinstance(key, tuple) and len(key) == 2 else ("main", key)
        step = _checks.integer(step, "a step in the schedule", 0, 2**63 - 1)
        if (_checks.text(loop, "a loop's name in the schedule"), step) in parsed:
            raise ValueError(f"the schedule has two entries for step {step} of loop {loop!r}")
        parsed[loop, step] = _checks.integer(size, f"the size in the schedule at {key!r}", 1)
    return parsed


def _checksum(value: Any) -> int | None:
    """Sum a value's pickle without copying its arrays, or give None if it has none."""
    buffers: list[pickle.PickleBuffer] = []
    try:
        checksum = zlib.crc32(pickle.dumps(value, 5, buffer_callback=buffers.append))
    except Exception:
        return None
    for buffer in buffers:
        checksum = zlib.crc32(buffer.raw(), checksum)
    return checksum


def _compare_argument(comm: Intracomm, index: int, value: Any) -> None:
    from mpi4py.util import pkl5

    roots = pkl5.Intracomm(comm).bcast(_payloads.dumps(value) if comm.rank == 0 else None)
    alike = comm.allgather(_payloads.matches(value, roots))
    if not all(alike):
        raise ValueError(
            f"members passed different arguments to dpm.run: argument {index + 1} of the function "
            f"differs between ranks 0 and {alike.index(False)}. Broadcast it first, or pass "
            "per-process values as context="
        )


def _agree_on_call(
    comm: Intracomm, args: tuple[Any, ...], options: _Options | Exception, progress: bool
) -> bool:
    """Raise the same error on every rank, or return rank 0's choice of a progress bar."""
    checksums = [_checksum(arg) for arg in args] if comm.size > 1 else []
    calls = comm.allgather((options, checksums, progress))
    for rank, (theirs, _, _) in enumerate(calls):
        if isinstance(theirs, Exception):
            raise options if rank == comm.rank and isinstance(options, Exception) else theirs
    for rank, (theirs, _, _) in enumerate(calls):
        for name, first, other in zip(_Options._fields, calls[0][0], theirs, strict=True):
            if first != other:
                raise ValueError(
                    f"members passed different arguments to dpm.run: {name} is {first!r} on "
                    f"rank 0, but {other!r} on rank {rank}"
                )
    for index in range(len(checksums)):
        sums = {theirs[index] for _, theirs, _ in calls}
        if len(sums) > 1 and None not in sums:
            _compare_argument(comm, index, args[index])
    return bool(calls[0][2])


def run(
    fn: Callable[..., Any],
    *args: Any,
    comm: Intracomm | None = None,
    size: int | None = None,
    schedule: Mapping[Any, int] | None = None,
    reserve: int = 0,
    leavers: str = "auto",
    keep_root: bool = False,
    context: Any = None,
    result: str = "root",
    progress: bool | None = None,
) -> Any:
    """Call ``fn(world, *args)`` on every member, and again after each resize.

    Collective over ``comm``, by default ``MPI.COMM_WORLD``.

    Args:
        size: The starting size; by default all of ``comm``.
        schedule: ``{step: size}`` or ``{(loop, step): size}``, the first step at each size.
        reserve: The number of spare processes to keep parked.
        leavers: "auto" ends spawned leavers and parks launched ones; or "park"; or "exit".
        keep_root: Keep rank 0 of ``comm`` as rank 0 of the world.
        context: Any object, as ``world.context`` on this process. It is never pickled.
        result: Who gets the final rank 0's value: rank 0 of ``comm`` ("root"), or "all".
        progress: Whether to show a progress bar; by default, where a terminal shows it.
    """
    if _current.world is not None:
        raise UsageError("dpm.run cannot be called inside the function of another dpm.run")
    comm = _current.resolve(comm)
    _core.check_comm(comm.py2f())
    options: _Options | Exception
    try:
        _checks.function(fn, "fn")
        _watchdog.grace_seconds()
        options = _Options(
            getattr(fn, "__qualname__", type(fn).__qualname__),
            len(args),
            comm.size if size is None else _checks.integer(size, "size", 1),
            _parse_schedule(schedule),
            _checks.integer(reserve, "reserve", 0),
            _choice(leavers, "leavers", _LEAVERS),
            bool(keep_root),
            _choice(result, "result", ("root", "all")),
        )
        main_names = _scan.scan(fn, args)
    except (TypeError, ValueError, UsageError) as error:
        options = error
    shown = _agree_on_call(
        comm, args, options, _progress.is_visible() if progress is None else bool(progress)
    )
    assert isinstance(options, _Options)

    program = _program.Program(fn, args, result == "all", shown)
    job = _core.create(
        comm.py2f(), min(options.size, comm.size), _LEAVERS.index(leavers), keep_root
    )
    if comm.rank == 0:
        job.set_greeting(_program.greeting(program, main_names))
        # At first, the spares include those that the starting size needs.
        command, short = _program.newcomer_command(), max(options.size - comm.size, 0)
        job.set_command(command, options.reserve + short if options.reserve else 0)
        job.set_command(command, options.reserve)
    outcome = Participant(job, program, context).take_part(Store(options.schedule), options.size)

    _core.await_departures()
    if outcome.error is not None:
        raise outcome.error
    for text in outcome.warnings:
        warnings.warn(f"dpm: {text}", RuntimeWarning, stacklevel=2)
    if outcome.exited:
        raise SystemExit(0)
    return outcome.value
