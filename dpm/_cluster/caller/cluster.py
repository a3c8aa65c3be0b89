"""``dpm.Cluster``: a job that a notebook, or any other Python process, starts and drives."""

from __future__ import annotations

import ast
import concurrent.futures
import contextvars
import itertools
import marshal
import os
import textwrap
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import CancelledError, Future
from pathlib import Path
from types import CodeType
from typing import Any

from dpm import _core
from dpm._base import checks, connections, host_lists, size_limit, usage
from dpm._base.errors import UsageError
from dpm._checkpoint.loading import Settings
from dpm._cluster import shipping, wire
from dpm._cluster.caller.dispatcher import Dispatcher
from dpm._cluster.caller.follower import Follower, JobFuture, error_of
from dpm._cluster.caller.ipython import hold_weakly, is_notebook, shorten_traceback
from dpm._cluster.caller.processes import LaunchSettings
from dpm._cluster.caller.task import Task
from dpm._cluster.messages import WHOLE, Call, Cell, Get, Put, Work
from dpm._cluster.wire import Packed
from dpm._data.history import History
from dpm._newcomers.arguments import Arguments
from dpm._policies import descriptions
from dpm._run import identity
from dpm._run.options import RESUMES, choice, parse_checkpoint, parse_schedule
from dpm._supervisor import formatting, schedulers, sizing
from dpm._supervisor.host_source import HostSource
from dpm._supervisor.sizing import Target

_COMPLETION_SECONDS = 1.0

_made: list[weakref.ref[Cluster]] = []
_kept: list[Cluster] = []  # the last one made, which %%dpm may use without a variable


def newest() -> Cluster | None:
    living = [cluster for ref in _made if (cluster := ref()) and not cluster._dispatcher.closed]
    return living[-1] if living else None


def _parse_ranks(ranks: Any) -> frozenset[int] | None:
    if ranks is None:
        return None
    listed = ranks if isinstance(ranks, Iterable) else [ranks]
    if chosen := frozenset(checks.integer(rank, "a rank", 0) for rank in listed):
        return chosen
    raise ValueError("ranks is empty; pass None for all")


def _check_variable(name: Any, may_have_dots: bool) -> str:
    parts = checks.text(name, "a variable's name").split(".")
    if not all(part.isidentifier() for part in parts) or (len(parts) > 1 and not may_have_dots):
        raise ValueError(f"{name!r} is not a variable's name")
    return str(name)


def _compile(source: str, filename: str) -> tuple[CodeType, CodeType | None]:
    """Compile a cell, and apart from it the last expression if its value is to show."""
    tree, last = ast.parse(source, filename), None
    if tree.body and isinstance(final := tree.body[-1], ast.Expr):
        line = source.encode().splitlines()[(final.end_lineno or 1) - 1]
        if not line[final.end_col_offset :].lstrip().startswith(b";"):
            tree.body.pop()
            last = compile(ast.Expression(final.value), filename, "eval", dont_inherit=True)
    return compile(tree, filename, "exec", dont_inherit=True), last


def _find_hosts(
    size: int, reserve: int, listed: host_lists.Hosts, slurm: Any
) -> tuple[Target, HostSource | None]:
    """Return where to start, which under Slurm may be with fewer members."""
    sbatch_args = schedulers.read_slurm_argument(slurm, listed)
    if sbatch_args is None:
        listed = schedulers.by_host_names(listed) or schedulers.allocated()
        connections.require_reach(host_lists.far(listed))
        size_limit.check_size(size + reserve, listed)
        return Target(size, listed), None
    from dpm._supervisor.slurm.nodes import SlurmNodes

    source = SlurmNodes(sbatch_args)
    try:
        return sizing.await_hosts(source, size), source
    except BaseException:
        source.close()
        raise


class Cluster:
    """An MPI job that this process starts and drives, without initialising MPI itself.

    Commands run one at a time, in order. The members end with ``close``, or with this process.
    If one dies, the command raises ``MemberLost``, and all restart from their set-up code.

    Args:
        size: The number of members. ``SpawnError`` says why, if they cannot start.
        reserve: The number of spare processes to keep parked.
        hosts: Those that it may use, as in "a:4,b:4"; by default the allocation's, or this one.
        initializer: Called once in every process, before it runs any other code of the caller's.
        slurm: Whether to get nodes from Slurm and give them back; or the flags for ``sbatch``.
    """

    def __init__(
        self,
        size: int,
        reserve: int = 0,
        hosts: Iterable[str] | str | None = None,
        *,
        initializer: Callable[[], object] | None = None,
        slurm: bool | str | None = None,
    ) -> None:
        if initializer is not None:
            checks.function(initializer, "initializer")
        self._shipper = shipping.Shipper(initializer)
        size, reserve = checks.integer(size, "size", 1), checks.integer(reserve, "reserve", 0)
        first, source = _find_hosts(size, reserve, host_lists.parse(hosts or ()), slurm)
        self._dispatcher = Dispatcher(LaunchSettings.here(reserve), first, source)
        self._status = self._dispatcher.status
        self._close = weakref.finalize(self, self._dispatcher.close)
        self._cell_numbers = itertools.count(1)
        try:
            Follower(self._dispatcher, self._dispatcher.start).follow()
            if self._dispatcher.start.error:
                raise self._dispatcher.start.error
            if initializer is not None:
                self.execute("")  # so that a failure shows now
            if first.size < size:
                self.resize(size)
        except BaseException:
            self._close()
            raise
        _made[:] = [*(ref for ref in _made if ref()), weakref.ref(self)]
        _kept[:] = [self]
        hold_weakly(type(self))

    def __enter__(self) -> Cluster:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> str:
        raise UsageError("a cluster belongs to the process that made it; members use `world`")

    def __repr__(self) -> str:
        state = "closed" if self._dispatcher.closed else formatting.plural(self.size, "member")
        return f"<dpm.Cluster {self._status.name!r}: {state}>"

    def _describe(self) -> dict[str, Any]:
        usage.add_usage((facts := self._status.describe())["members"])
        return facts

    def _repr_html_(self) -> str | None:
        return None if self._dispatcher.closed else formatting.as_html(self._describe())

    @property
    def size(self) -> int:
        """The number of members, or 0 once the cluster is closed."""
        return 0 if self._dispatcher.closed else self._status.view.size

    @property
    def history(self) -> History:
        """Each resize since the members started, as ``world.history``."""
        return self._status.history()

    def _wait(self, task: Task, interrupt: Callable[[], None]) -> None:
        """Follow a task to its end, turning each Ctrl-C into an interrupt of the members."""
        __tracebackhide__ = True
        follower, interrupts = Follower(self._dispatcher, task), 0
        while True:
            try:
                follower.follow()
                break
            except KeyboardInterrupt:
                interrupts += 1
                if interrupts > 2:
                    raise
                interrupt()
        error = error_of(task)
        if interrupts and (error is None or isinstance(error, CancelledError)):
            error = KeyboardInterrupt(f"dpm: {error or 'the command had finished'}")
        if error:
            raise shorten_traceback(error)

    def _make_task(self, work: Work) -> Task:
        task = self._dispatcher.make_task(work)
        if not isinstance(work, Get):  # which runs none of the caller's code
            task.update = self._shipper.pack_update()
        return task

    def _command(self, work: Work) -> dict[int, Packed | None]:
        __tracebackhide__ = True
        task = self._make_task(work)
        self._dispatcher.submit(task)
        self._wait(task, lambda: self._dispatcher.interrupt(task))
        return task.values

    def _pack_call(
        self,
        fn: Callable[..., Any],
        arguments: Arguments,
        schedule: Any,
        policy: Any,
        checkpoint: Any,
        every: Any,
        resume: Any,
    ) -> Call:
        checks.function(fn, "fn")
        sizes, (root, every) = parse_schedule(schedule), parse_checkpoint(checkpoint, every)
        if sizes and not self._status.may_queue:
            view = self._status.view
            size_limit.check_size(max(sizes.values()), view.hosts, len(view.processes))
        packed_policy, described, saving = b"", descriptions.describe(policy), None
        parcel = self._shipper.pack_call(fn, arguments)
        if policy is not None and not described:
            checks.function(policy, "policy")
            packed_policy = self._shipper.pack("the policy", policy)
        accepts_changes = choice(resume, "resume", RESUMES) == "changed"
        if root and (call := identity.describe(fn, arguments, is_required=True)):
            saving = Settings(Path(root), every, call, accepts_changes)
        return Call(parcel, is_notebook(), sizes, packed_policy, described, saving)

    def run(
        self,
        fn: Callable[..., Any],
        *args: Any,
        kwargs: Mapping[str, Any] | None = None,
        schedule: Mapping[Any, int] | None = None,
        policy: Callable[[Any], int | None] | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_every: int | None = None,
        resume: str = "same",
    ) -> Any:
        """Call ``fn(world, *args, **kwargs)`` as ``dpm.run`` does, and return rank 0's value.

        The function, its arguments and its value are pickled. Data that it alone has declared is
        dropped at its end. Raises ``MemberError`` if a member raises; Ctrl-C is an ``interrupt``.
        """
        __tracebackhide__ = True
        options = schedule, policy, checkpoint, checkpoint_every, resume
        call = self._pack_call(fn, Arguments.parse(args, kwargs), *options)
        return wire.loads(self._command(call)[0])

    def submit(
        self,
        fn: Callable[..., Any],
        *args: Any,
        kwargs: Mapping[str, Any] | None = None,
        schedule: Mapping[Any, int] | None = None,
        policy: Callable[[Any], int | None] | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_every: int | None = None,
        resume: str = "same",
    ) -> Future[Any]:
        """Start ``run`` after any earlier commands, and return a future of its value or error.

        The future's ``cancel()`` also stops a job that is running.
        """
        options = schedule, policy, checkpoint, checkpoint_every, resume
        task = self._make_task(self._pack_call(fn, Arguments.parse(args, kwargs), *options))
        future = JobFuture(self._dispatcher, task)
        self._dispatcher.submit(task)
        # A kernel knows by the context which cell some output belongs to.
        follow = contextvars.copy_context().run
        threading.Thread(
            target=follow, args=(future._follow, self), name="dpm job", daemon=True
        ).start()
        return future

    def execute(
        self, code: str, setup: bool = False, ranks: Iterable[int] | int | None = None
    ) -> None:
        """Run code on every member, or on ``ranks``, in a lasting namespace that holds ``world``.

        With ``setup``, it runs again on all members after each resize, and takes no ``ranks``.
        Output is shown here, labelled by rank. Raises ``MemberError`` if a member raises.
        """
        __tracebackhide__ = True
        source = textwrap.dedent(checks.text(code, "code"))
        self._execute(source, None, bool(setup), None, ranks)

    def _execute(
        self, source: str, filename: str | None, setup: bool, cell_id: str | None, ranks: Any
    ) -> None:
        __tracebackhide__ = True
        own_name = f"<cell {next(self._cell_numbers)}>"
        filename, key = filename or own_name, cell_id or own_name
        chosen = _parse_ranks(ranks)
        if setup and chosen is not None:
            raise ValueError("set-up code runs on all members, so it takes no ranks")
        body, last = _compile(source, filename)
        definitions = self._shipper.pack_definitions(body)
        definitions |= self._shipper.pack_definitions(last) if last else {}
        code, is_rich = marshal.dumps((body, last)), is_notebook()
        self._command(
            Cell(source, filename, code, definitions, chosen, setup, key, bool(cell_id), is_rich)
        )

    def _list_names(self, path: list[str]) -> list[str]:
        try:
            return self._dispatcher.list_names(path).result(_COMPLETION_SECONDS)
        except concurrent.futures.TimeoutError:
            return []

    def __getitem__(self, name: str) -> Any:
        """Return a variable's values, or an attribute's as in "u.local", in rank order.

        For a declared array or rows, return the whole; that also works between the steps of a
        running job. Raises ``KeyError`` if any member lacks the variable.
        """
        __tracebackhide__ = True
        values = self._command(Get(_check_variable(name, may_have_dots=True)))
        if WHOLE in values:
            if isinstance(whole := wire.loads(values[WHOLE]), BaseException):
                raise whole
            return whole
        if missing := [rank for rank, pickled in values.items() if pickled is None]:
            variable, ranks = name.partition(".")[0], formatting.spell_ranks(missing)
            text = f"there is no variable {variable!r} on rank {ranks}"
            if len(missing) == len(values):
                text += ". A job's own data ends with it: return it, or declare it in a set-up cell"
            raise shorten_traceback(KeyError(text))
        return [wire.loads(values[rank]) for rank in sorted(values)]

    def __setitem__(self, name: str, value: Any) -> None:
        """Set a variable to a copy of the value on all members, and on those that come later."""
        __tracebackhide__ = True
        if _check_variable(name, may_have_dots=False) == "world":
            raise ValueError("the name 'world' is taken")
        self._command(Put(name, self._shipper.pack_variable(name, value)))

    __iter__ = None  # or Python would try cluster[0]

    def resize(self, n: int, hosts: Iterable[str] | str | None = None) -> None:
        """Return once there are ``n`` members, all on ``hosts`` if those are given.

        A running job is resized between two steps, and a cell at its end. Raises ``ValueError``
        above the size limit, and ``SpawnError`` if newcomers cannot start; the job is then intact.
        """
        __tracebackhide__ = True
        status, size = self._status, checks.integer(n, "the size", 1)
        task, listed = self._dispatcher.make_task(None), host_lists.parse(hosts or ())
        view, refit = status.view, _core.FIT_HOSTS if listed else _core.KEEP_HOSTS
        if not status.may_queue:  # Slurm has limits of its own
            size_limit.check_size(size, listed or view.hosts, len(view.processes))
        self._dispatcher.resize(size, refit, listed, task)

        def interrupt() -> None:
            if not self._dispatcher.interrupt_resize(task):
                task.has_follower = False
                raise KeyboardInterrupt("dpm: no longer waiting, but the resize stands")

        self._wait(task, interrupt)

    def interrupt(self) -> None:
        """Stop the running command at a step's end, without waiting for that.

        Its future gets ``CancelledError``. A second call, while it still runs, restarts the
        members as ``restart`` does.
        """
        self._dispatcher.interrupt()

    def restart(self) -> None:
        """Replace all members with new processes, which run the set-up code again.

        Any running command is cancelled. Declared data starts again from its first values, values
        set by ``cluster[name] =`` are sent again, and all other variables are lost.
        """
        __tracebackhide__ = True
        task = self._make_task(None)
        self._dispatcher.restart(task)
        self._wait(task, lambda: self._dispatcher.interrupt(task))

    def close(self) -> None:
        """Stop any running command, and end the members. Later commands raise ``UsageError``."""
        self._close()
