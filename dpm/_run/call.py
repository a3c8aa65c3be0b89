"""``dpm.run``: checking the call, and starting the job."""

from __future__ import annotations

import contextlib
import os
import pickle
import warnings
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from dpm import _core
from dpm._base import checks, current, early_warning, mpi_library, payloads, time_limits
from dpm._base.errors import UsageError
from dpm._base.run_options import RUN_OPTIONS, RunOptions
from dpm._checkpoint import folder, identity, loading
from dpm._checkpoint.saver import Settings
from dpm._control import registry
from dpm._control.reporter import ControlServer
from dpm._data.store import Store
from dpm._policies import flags
from dpm._recovery import lifeline
from dpm._run import module_changes, scan, uncaught, user_modules
from dpm._run.arguments import Arguments
from dpm._run.assembly import assemble
from dpm._run.initializer import call_together
from dpm._run.program import Program, pack_greeting, set_command
from dpm._run.progress import is_visible

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_T = TypeVar("_T")
_LEAVERS = {"auto": _core.LEAVERS_AUTO, "park": _core.LEAVERS_PARK, "exit": _core.LEAVERS_EXIT}


class _Options(NamedTuple):
    function: str
    arguments: int
    kwargs: list[str]
    initializer: bool
    policy: bool
    size: int
    schedule: dict[tuple[str, int], int]
    reserve: int
    leavers: str
    keep_root: bool
    result: str
    name: str | None
    checkpoint: str | None
    checkpoint_every: int | None


def _choice(value: Any, what: str, choices: Collection[str]) -> str:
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
        step = checks.integer(step, "a step in the schedule", 0, 2**63 - 1)
        if (checks.text(loop, "a loop's name in the schedule"), step) in parsed:
            raise ValueError(f"the schedule has two entries for step {step} of loop {loop!r}")
        parsed[loop, step] = checks.integer(size, f"the size in the schedule at {key!r}", 1)
    return parsed


def _parse_checkpoint(path: Any, every: Any) -> tuple[str | None, int | None]:
    if path is None and every is not None:
        raise ValueError("checkpoint_every needs checkpoint=, the directory to save in")
    if path is not None and not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"checkpoint must be the path of a directory, not {path!r}")
    if path == "":
        raise ValueError("checkpoint must be the path of a directory, not ''")
    return (
        None if path is None else os.path.abspath(os.path.expanduser(os.fsdecode(path))),
        None if every is None else checks.integer(every, "checkpoint_every", 1, 2**62),
    )


def _compare_argument(comm: Intracomm, label: str, value: Any) -> None:
    roots = mpi_library.large(comm.py2f()).bcast(payloads.dumps(value) if comm.rank == 0 else None)
    alike = comm.allgather(payloads.matches(value, roots))
    if not all(alike):
        raise ValueError(
            f"members passed different arguments to dpm.run: {label} of the function "
            f"differs between ranks 0 and {alike.index(False)}. Broadcast it first, or pass "
            "per-process values as context="
        )


def _agree_on_call(
    comm: Intracomm, arguments: dict[str, Any], options: _Options | Exception, choices: _T
) -> _T:
    """Raise the same error on every rank, or return rank 0's ``choices``."""
    checksums = [*map(module_changes.checksum, arguments.values())] if comm.size > 1 else []
    summary = None if isinstance(options, Exception) else pickle.dumps((options, checksums))
    roots_summary, choices = comm.bcast((summary, choices))
    differs = bytearray([summary is None or summary != roots_summary])
    comm.Allreduce(mpi_library.load().IN_PLACE, differs, mpi_library.load().BOR)
    if not differs[0]:
        return choices
    calls = comm.allgather((options, checksums))
    for rank, (theirs, _) in enumerate(calls):
        if isinstance(theirs, Exception):
            raise options if rank == comm.rank and isinstance(options, Exception) else theirs
    for rank, (theirs, _) in enumerate(calls):
        for name, first, other in zip(_Options._fields, calls[0][0], theirs, strict=True):
            if first != other:
                raise ValueError(
                    f"members passed different arguments to dpm.run: {name} is {first!r} on "
                    f"rank 0, but {other!r} on rank {rank}"
                )
    for index, (label, value) in enumerate(arguments.items() if checksums else ()):
        sums = {theirs[index] for _, theirs in calls}
        if len(sums) > 1 and None not in sums:
            _compare_argument(comm, label, value)
    return choices


def _open_server(options: _Options, shell: RunOptions) -> ControlServer | None:
    chosen = shell.name or options.name
    if name := chosen or shell.script_name:
        return ControlServer(name, chosen is not None, shell.word, options.checkpoint)
    return None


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
    name: str | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    progress: bool | None = None,
    kwargs: Mapping[str, Any] | None = None,
    initializer: Callable[[], object] | None = None,
    policy: Callable[[Any], int | None] | None = None,
) -> Any:
    """Call ``fn(world, *args, **kwargs)`` on every member, and again after each resize.

    Collective over ``comm``, by default ``MPI.COMM_WORLD``.

    Args:
        size: The starting size; by default all of ``comm``.
        schedule: ``{step: size}`` or ``{(loop, step): size}``, the first step at each size.
        reserve: The number of spare processes to keep parked.
        leavers: "auto" ends spawned leavers and parks launched ones; or "park"; or "exit".
        keep_root: Keep rank 0 of ``comm`` as rank 0 of the world.
        context: Any object, as ``world.context`` on this process. It is never pickled.
        result: Who gets the final rank 0's value: rank 0 of ``comm`` ("root"), or "all".
        name: The name by which ``dpm ps`` and ``dpm resize`` know the job.
        checkpoint: A directory to save in. The run resumes from what it finds there.
        checkpoint_every: The interval in steps; by default five minutes.
        progress: Whether to show a progress bar; by default, where a terminal shows it.
        kwargs: Keyword arguments for the function.
        initializer: Called once in every process, after MPI has started and before the function
            is unpickled there.
        policy: Called on rank 0 now and then with the job's progress. Returns a size, or None.
    """
    if current.world is not None:
        raise UsageError("dpm.run cannot be called inside the function of another dpm.run")
    comm = current.resolve(comm)
    _core.check_comm(comm.py2f())
    size = comm.size if size is None else size
    if lifeline.current and lifeline.current.has_lost_processes:
        comm = mpi_library.wrap(_core.survivors(comm.py2f()))
    # If several runs go on side by side, `dpm run` speaks only to that of the launch's rank 0.
    shell = RUN_OPTIONS if mpi_library.load().COMM_WORLD.rank == 0 else RunOptions()
    options: _Options | Exception
    server, first_size, arguments = None, None, Arguments(args, {})
    with contextlib.ExitStack() as owned:
        try:
            checks.function(fn, "fn")
            arguments = Arguments.parse(args, kwargs)
            if initializer is not None:
                checks.function(initializer, "initializer")
            if policy is not None:
                checks.function(policy, "policy")
            time_limits.grace_seconds(), time_limits.spawn_seconds()
            options = _Options(
                getattr(fn, "__qualname__", type(fn).__qualname__),
                len(args),
                sorted(arguments.kwargs),
                initializer is not None,
                policy is not None,
                checks.integer(size, "size", 1),
                _parse_schedule(schedule),
                checks.integer(reserve, "reserve", 0),
                _choice(leavers, "leavers", _LEAVERS),
                bool(keep_root),
                _choice(result, "result", ("root", "all")),
                None if name is None else registry.check_name(name),
                *_parse_checkpoint(checkpoint, checkpoint_every),
            )
            main_names = scan.scan(fn, arguments.labelled(), comm)
            if comm.rank == 0 and (server := _open_server(options, shell)):
                owned.callback(server.close)
            if comm.rank == 0 and options.checkpoint:
                owned.enter_context(folder.claim(Path(options.checkpoint)))
                if lifeline.current and lifeline.current.origin[1] > 0:  # a relaunch
                    first_size = loading.newest_size(Path(options.checkpoint))
                elif shell.resume and shell.resume[0] == options.checkpoint:
                    first_size = shell.resume[1]
        except (TypeError, ValueError, UsageError, OSError, Warning) as error:
            options = error
        shown = is_visible() if progress is None else bool(progress)
        choices = shown, server is not None, first_size
        shown, is_named, first_size = _agree_on_call(comm, arguments.labelled(), options, choices)
        assert isinstance(options, _Options)

        policy = flags.make_policy(RUN_OPTIONS.policy) if RUN_OPTIONS.policy else policy
        program = Program(fn, arguments, result == "all", shown, is_named, policy=policy)
        store, size = Store(options.schedule), first_size or options.size
        if options.checkpoint:
            call = identity.of(fn, arguments.labelled())
            saving = Path(options.checkpoint), options.checkpoint_every, call
            program, store.restores = program._replace(checkpoints=Settings(*saving)), "checkpoint"
        if lifeline.current:
            program = program._replace(supervisor=lifeline.current.origin)
        spares = options.reserve if shell.reserve is None else shell.reserve
        wanted = max([size + spares, *options.schedule.values()])
        first = min(size, comm.size)
        # Newcomers call the initializer themselves, so they must not get what it makes here.
        greeting = (
            pack_greeting(assemble, program, main_names, initializer) if comm.rank == 0 else ()
        )
        if initializer is not None:
            call_together(initializer, comm)
        job = _core.create(comm.py2f(), first, _LEAVERS[leavers], keep_root, wanted)
        if comm.rank == 0:
            job.set_greeting(greeting)
            set_command(job, spares, max(size - comm.size, 0))
        outcome = assemble(job, program, context, server).run(store, size)
        user_modules.note_changes(user_modules.RUN)

    _core.await_departures()
    if isinstance(outcome.error, SystemExit):  # a scheduler's warning has been heeded
        early_warning.pending.clear()
    if outcome.error is not None:
        uncaught.report_once(outcome.error, comm.rank)
        raise outcome.error
    for text in outcome.warnings:
        warnings.warn(f"dpm: {text}", RuntimeWarning, stacklevel=2)
    if outcome.exited:
        raise SystemExit(0)
    return outcome.value
