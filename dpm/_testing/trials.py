"""Running a function in one of the ways that ``check_elastic`` compares."""

from __future__ import annotations

import contextlib
import copy
import functools
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
from dpm._base import mpi_library
from dpm._base.copies import copy_together
from dpm._base.errors import Stopping
from dpm._core import SAVE
from dpm._data.history import Change
from dpm._data.kinds.array.blocks import Blocks
from dpm._data.store import walk
from dpm._fingerprint.calls import Opaque
from dpm._newcomers.arguments import Arguments
from dpm._run.call import run
from dpm._safety.inspector import Inspector
from dpm._testing import named_paths
from dpm._testing.file_contents import Written
from dpm._testing.journal import Journal
from dpm._testing.workspace import Workspace
from dpm._world.entry import Entry
from dpm._world.world import World

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_T = TypeVar("_T")
Place = tuple[str, int]  # a loop's name and a step
_LOOK = 64  # a flag beside those of the loops
_STOPPED = "stopped by check_elastic"


class Look(NamedTuple):
    """All of the declared data before a step, or with no place at the function's end."""

    place: Place | None
    is_on_entry: bool  # whether no step has run since the function was entered again
    data: dict[str, Any]


class Report(NamedTuple):
    value: Any
    steps: dict[str, int]  # of each loop
    most_members: int | None  # that the arrays allow


looks: list[Look] = []  # on rank 0, which stays one process in every trial


class _Prober:
    """Observes the loops, to look at the data and to stop the run right after a checkpoint."""

    def __init__(self, entry: Entry, is_looking: bool) -> None:
        self._entry, self._is_looking = entry, is_looking

    def gather_data(self, is_end: bool) -> dict[str, Any]:
        entry, store, data = self._entry, self._entry.store, {}
        comm = mpi_library.wrap(entry.job.inner)
        for kind in store.kinds:
            # At the end, the function may have freed its buffers.
            is_gone = is_end and kind.is_split and kind.is_lent
            own = set(kind.names()) - (kind.bound.keys() if is_gone else set())
            for name in sorted(set.intersection(*comm.allgather(own))):
                data[f"{kind.noun} {name!r}"] = copy_together(kind.comparable(entry.job, name))
        return data

    def look(self, is_on_entry: bool = False, is_end: bool = False) -> None:
        entry, store = self._entry, self._entry.store
        if not self._is_looking:
            return
        if not is_end:
            entry.has_collected &= not is_on_entry
            entry.collect()
        data = self.gather_data(is_end)
        if entry.rank == 0:
            path = entry.position
            place = None if is_end else (path[-1], store.find_loop(path).next_step)
            looks.append(Look(place, is_on_entry, data))

    def open(self, name: str, step: int, count: int | None, change: Change | None) -> None:
        if change:
            self.look(is_on_entry=True)

    def update(self, step: int, flags: int) -> None:
        if flags & _LOOK:
            self.look()
        if flags & _LOOK and flags & SAVE:
            raise Stopping(_STOPPED)

    def close(self, step: int, resumes: bool) -> None:
        pass


@dataclass
class _Probed(Opaque):
    """The function of a trial. With ``stops``, it saves and stops at each of the places."""

    fn: Callable[..., Any]
    arguments: Arguments
    places: list[Place]
    stops: bool
    is_looking: bool
    reports_data: bool

    def __call__(self, world: World) -> Report:
        loops, store = world._loops, world._entry.store
        world._entry.is_trial = True
        flags, prober = _LOOK | SAVE * self.stops, _Prober(world._entry, self.is_looking)
        loops.planned_flags = {at: flags for at in self.places if not store.has_passed(*at)}
        loops.observers = [*loops.observers, prober]
        args, kwargs = self.arguments.read_only()
        if isinstance(inspector := world._entry.inspector, Inspector):
            inspector.follow(self.fn, args, kwargs)
        value = self.fn(world, *args, **kwargs)
        prober.look(is_end=True)
        if self.reports_data:
            value = {"value": value} | prober.gather_data(is_end=True)
        steps = dict(store.reached)
        for path, loop in walk(store.loops):
            steps[path[-1]] = max(steps.get(path[-1], 0), loop.next_step)
        limits = (block.spec.most_members for block in store.data[Blocks].values())
        return Report(value, steps, min(filter(None, limits), default=None))


def _record(journal: Journal, probed: _Probed, world: World) -> Report:
    with contextlib.nullcontext() if world._entry.is_rehearsal else journal.recording():
        return probed(world)


class Trials:
    """Each method runs the function to its end, with fresh copies of its arguments. Collective."""

    def __init__(
        self,
        fn: Callable[..., Any],
        arguments: Arguments,
        comm: Intracomm,
        initializer: Any,
        home: str,  # an empty folder that all ranks see
        ignored: Sequence[str],  # the patterns of files that are not compared
    ) -> None:
        self._journal = Journal(home, os.getcwd())
        if comm.rank == 0:
            self._workspace = Workspace(self._journal, named_paths.find((fn, arguments)), ignored)
        self._options = {"result": "all", "progress": False, "initializer": initializer}
        self._fn, self._arguments, self._comm = fn, arguments, comm
        self.places: list[Place] = []
        self.is_looking = False  # whether to fill ``looks``
        self.reports_data = False  # whether a result is a dict of the "value" and the declared data
        self.written: Written = {}  # by the last trial, on rank 0

    def _on_first(self, action: Callable[[], _T]) -> _T:
        """Return or raise on all ranks what it does on rank 0."""
        try:
            outcome = action() if self._comm.rank == 0 else None
        except OSError as error:
            self._comm.bcast(error)
            raise
        if isinstance(outcome := self._comm.bcast(outcome), Exception):
            raise outcome
        return outcome  # type: ignore[no-any-return]

    @contextlib.contextmanager
    def _fresh_files(self) -> Iterator[None]:
        def finish() -> None:
            self.written = self._workspace.finish()

        self._on_first(lambda: self._workspace.prepare())
        try:
            yield
        except BaseException:
            if self._comm.rank == 0:
                finish()
            raise
        self._comm.Barrier()
        self._on_first(finish)

    def _run(self, comm: Any, stops: bool = False, **options: Any) -> Report:
        given = [*self._arguments.args, *self._arguments.kwargs.values()]
        arrays = {id(it): it for it in given if isinstance(it, np.ndarray)}  # they are read-only
        fn, arguments = self._fn, self._arguments
        with contextlib.suppress(Exception):
            fn, arguments = copy.deepcopy((fn, arguments), arrays)
        probed = _Probed(fn, arguments, self.places, stops, self.is_looking, self.reports_data)
        recorded = functools.partial(_record, self._journal, probed)
        with contextlib.ExitStack() as after:
            after.callback(os.chdir, os.getcwd())
            report: Report = run(
                lambda world: recorded(world), comm=comm, **self._options | options
            )
        return report

    def at_fixed_size(self) -> Report:
        with self._fresh_files():
            return self._run(self._comm)

    def with_resizes(self, first: int, schedule: dict[Place, int]) -> Report:
        """Only the ``first`` ranks take part, so any larger size needs a spawn."""
        with self._fresh_files():
            return self._run_on_first(first, schedule)

    def _run_on_first(self, first: int, schedule: dict[Place, int]) -> Report:
        comm, report = self._comm.Split(self._comm.rank >= first), None
        try:
            if self._comm.rank < first:
                report = self._run(comm, schedule=schedule, leavers="park")
        except Exception as error:
            if first == self._comm.size:
                raise
            report = error  # type: ignore[assignment]
        finally:
            comm.free()
        if isinstance(report := self._comm.bcast(report), Exception):
            raise report
        return report  # type: ignore[no-any-return]

    def with_stops(self, sizes: Iterator[int]) -> Report:
        """Save at each of the places, end as if killed, and resume at the next of the sizes."""
        folder = self._on_first(lambda: tempfile.mkdtemp(dir=self._journal.home))
        with self._fresh_files():
            while True:
                try:
                    return self._run(self._comm, True, checkpoint=folder, size=next(sizes))
                except SystemExit as stop:
                    if stop.code != _STOPPED:
                        raise


@contextlib.contextmanager
def make_home(comm: Intracomm) -> Iterator[str]:
    """Several hosts are more likely to share the working directory than a temporary one."""
    within = os.getcwd() if len(set(comm.allgather(os.uname().nodename))) > 1 else None
    with contextlib.ExitStack() as made:
        make = functools.partial(tempfile.TemporaryDirectory, "", "dpm-", within)
        yield comm.bcast(None if comm.rank else os.path.realpath(made.enter_context(make())))
