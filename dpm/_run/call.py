"""``dpm.run``: checking the call, and starting the job."""

from __future__ import annotations

import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dpm import _core
from dpm._base import checks, current, early_warning, mpi_library, time_limits
from dpm._base.errors import HandedOver, UsageError
from dpm._base.run_options import RUN_OPTIONS, RunOptions
from dpm._checkpoint import loading
from dpm._checkpoint.loading import Settings
from dpm._control import registry
from dpm._control.reporter import ControlServer
from dpm._core import working_directory
from dpm._data.store import Store
from dpm._files import appended
from dpm._files.buffers import Buffers
from dpm._files.outputs import Outputs
from dpm._files.protection import now
from dpm._files.script import top_level
from dpm._fingerprint.calls import Call
from dpm._handover.messages import Terms
from dpm._policies import flags
from dpm._recovery import lifeline
from dpm._run import coupling, identity, succession, uncaught
from dpm._run.arguments import Arguments
from dpm._run.assembly import Handover, assemble
from dpm._run.initializer import call_together
from dpm._run.options import (
    RESUMES,
    Options,
    agree_on_call,
    choice,
    parse_checkpoint,
    parse_schedule,
)
from dpm._run.outcome import Outcome
from dpm._run.program import Greeter, Program, set_command
from dpm._run.progress import is_visible

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_LEAVERS = {"auto": _core.LEAVERS_AUTO, "park": _core.LEAVERS_PARK, "exit": _core.LEAVERS_EXIT}


def _open_server(options: Options, shell: RunOptions) -> ControlServer | None:
    chosen = shell.name or options.name
    if name := chosen or shell.script_name:
        return ControlServer(None if succession.current.successor else name, chosen is not None)
    return None


def _lock_seconds() -> float:
    """The lock may be the job's own, from before a death or before Slurm requeued it."""
    has_died = RUN_OPTIONS.is_relaunch or os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
    return time_limits.spawn_seconds() * has_died


def _plan_saves(options: Options, call: Call, run: str, has_saved: bool) -> Settings | None:
    """A relaunch never takes up an edit. With a checkpoint, the resume will name the difference."""
    is_edited = identity.is_edited(run, call)
    if is_edited and not has_saved:
        raise UsageError(
            f"the code or the globals of {options.function} have changed since the job began, so "
            "the relaunch would compute something else. Start the job again"
        )
    if not options.checkpoint:
        return None
    accepts_changes = (RUN_OPTIONS.resume or options.resume) == "changed" and not is_edited
    return Settings(Path(options.checkpoint), options.checkpoint_every, call, accepts_changes)


def _begin_outputs(comm: Intracomm, outputs: Outputs, has_terms: bool, has_saved: bool) -> Any:
    """Return on rank 0 the output that a later launch must leave alone. Collective."""
    if not (has_terms or outputs.checkpoints or lifeline.current):
        return None
    if comm.rank == 0 and RUN_OPTIONS.is_relaunch and outputs.launch_journal and not has_saved:
        appended.cut_back(outputs.journals()[0].read()[0], {}, top_level.appended)
    Buffers().flush(top_level.repeated.written)
    comm.Barrier()  # several ranks may have written one file
    remade = {
        path: n for own in comm.allgather(top_level.repeated.end()) for path, n in own.items()
    }
    outputs.news.remade = remade
    if comm.rank > 0:
        return None
    protection = top_level.protect(outputs.since, remade)
    if lifeline.current:
        starts_afresh = outputs.checkpoints and top_level.starts_afresh(outputs.checkpoints)
        lifeline.current.tell(protection=(outputs.since, {}, 0) if starts_afresh else protection)
    return protection


def _describe_ending(error: BaseException | None) -> str:
    if isinstance(error, (SystemExit, KeyboardInterrupt)):
        return "stopped"
    return "failed" if error else "finished"


def _conclude(outcome: Outcome, rank: int, terms: Terms | None) -> Any:
    if isinstance(outcome.error, SystemExit):  # a scheduler's warning has been heeded
        early_warning.pending.clear()
    if outcome.error is not None:
        raise uncaught.prepare(outcome.error, rank, terms)
    for text in outcome.warnings:
        warnings.warn(f"dpm: {text}", RuntimeWarning, stacklevel=3)
    if outcome.exited:
        raise SystemExit(0)
    return outcome.value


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
    resume: str = "same",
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
        resume: If code or values differ from the checkpoint's, "same" refuses it, and "changed"
            lists them and goes on.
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
    launch = succession.current
    terms, successor = launch.begin_run(comm), launch.successor
    is_partial = comm.size < mpi_library.load().COMM_WORLD.size
    if lifeline.current and lifeline.current.has_lost_processes:
        comm = mpi_library.wrap(_core.survivors(comm.py2f()))
    # If several runs go on side by side, `dpm run` speaks only to that of the launch's rank 0.
    shell = RUN_OPTIONS if mpi_library.load().COMM_WORLD.rank == 0 else RunOptions()
    options: Options | Exception
    server, first_size, arguments = None, None, Arguments(args, {})
    call, saving = None, None
    is_coupled = False
    top_level.runs += 1
    run_name = f"{mpi_library.load().COMM_WORLD.rank}-{top_level.runs}"  # rank 0's counts
    with contextlib.ExitStack() as owned:
        try:
            checks.function(fn, "fn")
            arguments = Arguments.parse(args, kwargs)
            if initializer is not None:
                checks.function(initializer, "initializer")
            if policy is not None:
                checks.function(policy, "policy")
            time_limits.grace_seconds(), time_limits.spawn_seconds()
            options = Options(
                getattr(fn, "__qualname__", type(fn).__qualname__),
                len(args),
                sorted(arguments.kwargs),
                initializer is not None,
                policy is not None,
                checks.integer(size, "size", 1),
                parse_schedule(schedule),
                checks.integer(reserve, "reserve", 0),
                choice(leavers, "leavers", _LEAVERS),
                bool(keep_root),
                choice(result, "result", ("root", "all")),
                None if name is None else registry.check_name(name),
                *parse_checkpoint(checkpoint, checkpoint_every),
                choice(resume, "resume", RESUMES),
            )
            greeter = Greeter(fn, arguments, initializer)
            owned.enter_context(greeter.keeping_sources())
            is_coupled = coupling.is_coupled(context, comm)
            if is_coupled and (options.checkpoint or lifeline.current):
                raise coupling.refuse("checkpoint=" if options.checkpoint else "--recover")
            if comm.rank == 0 and (server := _open_server(options, shell)):
                owned.callback(server.close)
            if comm.rank == 0 and options.checkpoint and not successor:
                owned.enter_context(loading.claim(options.checkpoint, _lock_seconds()))
                if RUN_OPTIONS.is_relaunch:
                    first_size = loading.newest_size(options.checkpoint)
            if comm.rank == 0 and (options.checkpoint or terms or lifeline.current):
                call = identity.describe(fn, arguments, is_required=bool(options.checkpoint))
                saving = call and _plan_saves(options, call, run_name, first_size is not None)
        except (TypeError, ValueError, UsageError, OSError, Warning) as error:
            options = error
        shown = is_visible() if progress is None else bool(progress)
        choices = shown, server is not None, first_size, saving, run_name, now()
        choices = agree_on_call(comm, arguments.labelled(), options, choices)
        shown, is_named, first_size, saving, run_name, since = choices
        assert isinstance(options, Options)
        if outcome := launch.replay(comm, call):
            if initializer is not None:
                call_together(initializer, comm)
            outcome.value = outcome.value if result == "all" or comm.rank == 0 else None
            return _conclude(outcome, comm.rank, terms)

        policy = flags.make_policy(RUN_OPTIONS.policy) if RUN_OPTIONS.policy else policy
        program = Program(fn, arguments, result == "all", shown, is_named)
        program = program._replace(terms=terms, policy=policy, has_labels=RUN_OPTIONS.has_labels)
        store, size = Store(options.schedule), first_size or options.size
        journal = RUN_OPTIONS.journals and RUN_OPTIONS.journals + run_name
        store.outputs = Outputs(since, working_directory(), options.checkpoint, journal)
        protection = _begin_outputs(comm, store.outputs, bool(terms), first_size is not None)
        if is_named:
            is_coupled = comm.allreduce(is_coupled, max)
        if server:
            stands_for_launch = is_partial and bool(shell.name or not options.name)
            server.decline_stops(coupling.find_stop_obstacle(is_coupled, stands_for_launch))
        if saving:
            program, store.restores = program._replace(checkpoints=saving), "checkpoint"
        if successor:
            size, store.restores = comm.size, "handover"
        if lifeline.current:
            program = program._replace(supervisor=lifeline.current.origin)
        spares = options.reserve if shell.reserve is None else shell.reserve
        later_size = 0
        if terms and terms.room:  # beyond which it grows by handovers, as it computes
            later_size, size = size * (size > terms.room), min(size, terms.room)
            spares = min(spares, terms.room - size)
        scheduled = () if terms and terms.room else options.schedule.values()
        wanted = max([size + spares, *scheduled])
        first = min(size, comm.size)
        # Newcomers call the initializer themselves, so they must not get what it makes here.
        greeting = greeter.pack(assemble, program) if comm.rank == 0 else None
        if initializer is not None:
            call_together(initializer, comm)
        job = _core.create(comm.py2f(), first, _LEAVERS[leavers], keep_root, wanted)
        launch.set_clock(job)
        handover = Handover(job, terms, successor) if terms else None
        if handover:
            handover.giver.deferred_size = later_size
        if terms and server:
            owned.enter_context(launch.attend(job, server, call, store, protection))
        if greeting:
            greeting.give_to(job)
            set_command(job, spares, max(size - comm.size, 0))
        driver = assemble(job, program, context, server, handover)
        outcome = launch.guard(lambda: driver.run(store, size), comm.rank == 0)
        if server:
            server.has_moved = isinstance(outcome.error, HandedOver)
            server.ending = _describe_ending(outcome.error)

    _core.await_departures()
    if comm.rank == 0:
        describe = functools.partial(identity.describe, fn, arguments, is_required=False)
        launch.keep(options.function, call, describe, store, outcome)
    return _conclude(outcome, comm.rank, terms)
