"""A launch process's way from a call of ``dpm.run`` to its outcome."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from dpm import _core
from dpm._base import mpi_library, size_limit, time_limits
from dpm._base.errors import Error, UsageError, from_code
from dpm._base.run_options import RUN_OPTIONS, RunOptions
from dpm._base.stderr import say
from dpm._checkpoint import loading
from dpm._checkpoint.loading import Settings
from dpm._core import working_directory
from dpm._data.store import Store
from dpm._driver.imports import import_leading
from dpm._driver.outcome import Outcome
from dpm._files import appended
from dpm._files.buffers import Buffers
from dpm._files.outputs import Outputs
from dpm._files.protection import now
from dpm._files.script import top_level
from dpm._fingerprint.calls import Call
from dpm._link import link, messages
from dpm._newcomers.program import Greeter, Greeting, Program, set_command
from dpm._newcomers.warm_owner import WarmOwner
from dpm._policies import descriptions
from dpm._recovery import lifeline
from dpm._run import coupling, identity, succession
from dpm._run.assembly import Handover, assemble
from dpm._run.initializer import call_together
from dpm._run.options import (
    LEAVERS,
    Options,
    Request,
    agree_on_call,
)
from dpm._run.progress import is_visible
from dpm._supervisor.job_supervisor import in_this_process

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm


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


class _Choices(NamedTuple):
    """What rank 0 decides for all."""

    shows_progress: bool
    is_named: bool
    has_built_in_policy: bool
    saved_size: int | None  # of the checkpoint that a relaunch will resume
    saving: Settings | None
    run_name: str
    since: float


class Start:
    """One call. Its public methods are collective over ``comm``, and come in this order."""

    def __init__(self, comm: Intracomm, owned: contextlib.ExitStack) -> None:
        world = mpi_library.load().COMM_WORLD
        self._launch, self._owned = succession.current, owned
        self.terms, self._successor = self._launch.begin_run(comm), self._launch.successor
        self._is_partial = comm.size < world.size
        if lifeline.current and lifeline.current.has_lost_processes:
            comm = mpi_library.wrap(_core.survivors(comm.py2f()))
        self.comm = comm
        # If several runs go on side by side, `dpm run` speaks only to that of the launch's rank 0.
        self._shell = RUN_OPTIONS if world.rank == 0 else RunOptions()
        top_level.runs += 1
        self._run_name = f"{world.rank}-{top_level.runs}"  # rank 0's counts
        self._link: link.Link | None = (
            None  # in the owner of a run with a name or a built-in policy
        )
        self._is_named = False
        self._policy: Any = None  # a built-in one, described
        self._ending, self._called_at = "failed", time.monotonic()
        self._call: Call | None = None

    def agree(self, parse: Callable[[], Request], progress: bool | None) -> None:
        """Check the call, and claim its name and its directory. All raise the same error."""
        options: Options | Exception
        saved_size, saving, arguments = None, None, {}
        try:
            self._request = request = parse()
            options, arguments = request.options, request.arguments.labelled()
            self._greeter = Greeter(request.fn, request.arguments, request.initializer)
            self._owned.enter_context(self._greeter.keeping_sources())
            self._is_coupled = coupling.is_coupled(request.context, self.comm)
            if self._is_coupled and (options.checkpoint or lifeline.current):
                raise coupling.refuse("checkpoint=" if options.checkpoint else "--recover")
            if self.comm.rank == 0:
                saved_size, saving = self._claim(request)
        except (TypeError, ValueError, UsageError, OSError, Warning) as error:
            options = error
        shown = is_visible() if progress is None else bool(progress)
        own = _Choices(
            shown, self._is_named, bool(self._policy), saved_size, saving, self._run_name, now()
        )
        self._choices = agree_on_call(self.comm, arguments, options, own)

    def _claim(self, request: Request) -> tuple[int | None, Settings | None]:
        options, saved_size = request.options, None
        chosen = self._shell.name or options.name
        self._policy = RUN_OPTIONS.policy or descriptions.describe(request.policy)
        if name := chosen or self._shell.script_name:
            self._is_named = True
            claim = messages.Claim(name, chosen is not None, top_level.runs)
            self._link = self._successor.reach() if self._successor else self._take_name(claim)
        elif self._policy:
            self._link = self._owned.enter_context(in_this_process(is_named=False))
        if self._link:
            self._owned.callback(self._give_up_name, self._link)
        if options.checkpoint and not self._successor:
            self._owned.enter_context(loading.claim(options.checkpoint, _lock_seconds()))
            if RUN_OPTIONS.is_relaunch:
                saved_size = loading.newest_size(options.checkpoint)
        if options.checkpoint or self.terms or lifeline.current:
            is_required = bool(options.checkpoint)
            self._call = identity.describe(request.fn, request.arguments, is_required)
        has_saved = saved_size is not None
        return saved_size, self._call and _plan_saves(
            options, self._call, self._run_name, has_saved
        )

    def _take_name(self, claim: messages.Claim) -> link.Link:
        terms = self._shell.terms and messages.Terms(*self._shell.terms)
        try:
            own = (
                link.reach(terms)
                if terms
                else self._owned.enter_context(in_this_process(is_named=True))
            )
            name, refusal = own.ask(claim, terms.patience_seconds if terms else -1).message
        except Error as error:
            raise UsageError(f"the job's supervisor is out of reach: {error}") from None
        if refusal:
            raise from_code(*refusal)
        if name != claim.name:
            say(f"{claim.name} is in use, so this job is {name}")
        return own

    def _give_up_name(self, own: link.Link) -> None:
        with contextlib.suppress(Error):
            own.ask(messages.End(self._ending), time_limits.grace_seconds())

    def _initialize(self) -> None:
        if self._request.initializer is not None:
            call_together(self._request.initializer, self.comm)
        import_leading(self._request.fn)

    def replay(self) -> Outcome | None:
        """In a successor, return the outcome if the job has this run behind it."""
        if outcome := self._launch.replay(self.comm, self._call):
            self._initialize()
            if self._request.options.result != "all" and self.comm.rank > 0:
                outcome.value = None
        return outcome

    def _make_program(self) -> Program:
        request, choices = self._request, self._choices
        return Program(
            request.fn,
            request.arguments,
            request.options.result == "all",
            choices.shows_progress,
            choices.is_named,
            choices.saving,
            lifeline.current.terms if lifeline.current else None,
            self.terms,
            None if choices.has_built_in_policy else request.policy,
            choices.has_built_in_policy,
            RUN_OPTIONS.has_labels,
        )

    def _make_store(self) -> Store:
        options, choices = self._request.options, self._choices
        journal = RUN_OPTIONS.journals and RUN_OPTIONS.journals + choices.run_name
        outputs = Outputs(choices.since, working_directory(), options.checkpoint, journal)
        source = "handover" if self._successor else "checkpoint" if choices.saving else None
        return Store(options.schedule, outputs=outputs, restores=source)

    def _describe_run(self, protection: Any) -> messages.Begin:
        is_coupled = self._choices.is_named and self.comm.allreduce(self._is_coupled, max)
        has_launchs_name = self._shell.name or not self._request.options.name
        stands_for_launch = self._is_partial and bool(has_launchs_name)
        return messages.Begin(
            may_hand_over=bool(self.terms),
            obstacle=self._launch.obstacle,
            stop_obstacle=coupling.find_stop_obstacle(is_coupled, stands_for_launch),
            saves=bool(self.terms and self._request.options.checkpoint),
            protection=protection,
            cores=size_limit.count_cores() if self._link else 0,
            takes_questions=bool(self.terms),
            policy=self._policy,
        )

    def _plan_sizes(self) -> tuple[int, int, int]:
        """Return the first size, the spares, and any size that only a handover can reach."""
        options, room = self._request.options, self.terms and self.terms.room
        size = self.comm.size if self._successor else self._choices.saved_size or options.size
        spares = options.reserve if self._shell.reserve is None else self._shell.reserve
        if not room:
            return size, spares, 0
        first = min(size, room)
        return first, min(spares, room - first), size if size > room else 0

    def _create_job(self, program: Program, size: int, spares: int) -> _core.Job:
        comm, options = self.comm, self._request.options
        scheduled = () if self.terms and self.terms.room else options.schedule.values()
        # Newcomers call the initializer themselves, so they must not get what it makes here.
        self._greeting = self._greeter.pack(assemble, program) if comm.rank == 0 else None
        self._initialize()
        leavers, wanted = LEAVERS[options.leavers], max([size + spares, *scheduled])
        job = _core.create(comm.py2f(), min(size, comm.size), leavers, options.keep_root, wanted)
        self._launch.set_clock(job)
        if program.checkpoints:
            job.shield_newcomers()
        return job

    def _prepare_spawns(
        self, job: _core.Job, greeting: Greeting, size: int, spares: int
    ) -> WarmOwner:
        greeting.give_to(job)
        will_grow = max(self._request.options.schedule.values(), default=0) > job.process_count
        warm = WarmOwner(job, greeting.private[0], self._greeter.list_imports, will_grow)
        self._owned.callback(warm.end)
        set_command(job, warm, spares, max(size - self.comm.size, 0))
        return warm

    def run(self) -> Outcome:
        comm, launch, own, terms = self.comm, self._launch, self._link, self.terms
        program, self._store = self._make_program(), self._make_store()
        has_saved = self._choices.saved_size is not None
        protection = _begin_outputs(comm, self._store.outputs, bool(terms), has_saved)
        begin = self._describe_run(protection)
        size, spares, later_size = self._plan_sizes()
        job = self._create_job(program, size, spares)
        handover = Handover(job, terms, self._successor) if terms else None
        if handover:
            handover.giver.deferred_size = later_size
        if terms and own:
            self._owned.enter_context(launch.attend(job, own, self._call, self._store))
        if own:
            with contextlib.suppress(Error):  # a launch does not outlive its supervisor
                own.tell(begin._replace(seconds=time.monotonic() - self._called_at))
        warm = self._greeting and self._prepare_spawns(job, self._greeting, size, spares)
        driver = assemble(job, program, self._request.context, own, handover)
        driver.observers += [warm] if warm else []
        outcome = launch.guard(lambda: driver.run(self._store, size), comm.rank == 0)
        self._ending = _describe_ending(outcome.error)
        return outcome

    def end(self, outcome: Outcome) -> None:
        """The run has given back all that it had claimed."""
        request = self._request
        _core.await_departures()
        if self.comm.rank == 0:
            describe = functools.partial(identity.describe, request.fn, request.arguments, False)
            self._launch.keep(request.options.function, self._call, describe, self._store, outcome)
