"""``dpm.Job``: the pool as it is, for a program that keeps its own loop."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from dpm import _core
from dpm._base import checks, current, mpi_library
from dpm._world.entry import issue_warnings

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_T = TypeVar("_T")
_Argument = str | os.PathLike[str]


class Member(NamedTuple):
    id: int
    name: str
    rank: int
    host: str
    pid: int


def count_neighbours(job: _core.Job, has_parked: bool) -> int:
    """Count the members on this process's host, and with ``has_parked`` the other processes too."""
    rows = job.processes()
    here = next(host for id_, _, _, host, _ in rows if id_ == job.id)
    return sum(host == here and (has_parked or rank >= 0) for _, _, rank, host, _ in rows)


def members_of(job: _core.Job) -> list[Member]:
    everyone = map(Member._make, job.processes())
    return sorted((member for member in everyone if member.rank >= 0), key=lambda m: m.rank)


def _free(comm: Intracomm) -> None:
    stray = mpi_library.drop_strays(comm)
    comm.free()
    if stray:
        warnings.warn(f"dpm: {stray}", RuntimeWarning, stacklevel=4)


class Job:
    """A group of processes that one member can change while the others poll.

    Collective over ``comm``. In a program that a job has spawned, ``Job()`` joins it.
    """

    def __init__(self, comm: Intracomm | None = None) -> None:
        mpi_library.load()
        if comm is None and _core.spawned():
            self._job = _core.arrive()
            self._job.enter(None)
        else:
            self._job = _core.create(current.handle_of(comm), 0, 0, False)
        self._generation: int | None = self._job.generation
        self._comm = mpi_library.wrap(self._job.take_comm())

    def __enter__(self) -> Job:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        has_left = self._generation is not None and not self._comm
        if error is None or has_left or (isinstance(error, SystemExit) and not error.code):
            self.close()
        elif self._generation is not None:
            mpi_library.abort_at_exit()  # the others may be waiting for this process

    @property
    def comm(self) -> Intracomm:
        """The members' communicator, until the next change; null, and false, once removed."""
        return self._comm

    @property
    def members(self) -> list[Member]:
        """The ``id``, ``name``, ``rank``, ``host`` and ``pid`` of each member, by rank."""
        return members_of(self._job)

    def _changing(self, call: Callable[[], _T]) -> _T:
        """Make a call during which the members may change."""
        try:
            return call()
        finally:
            if self._generation is not None and self._generation != self._job.generation:
                old, self._generation = self._comm, self._job.generation
                self._comm = mpi_library.wrap(self._job.take_comm())
                _free(old)
            issue_warnings(self._job)

    def spawn(
        self,
        command: _Argument | Sequence[_Argument],
        count: int = 1,
        names: Sequence[str] | None = None,
    ) -> None:
        """Add ``count`` processes of a program, or of a list of a program and its arguments.

        The owner alone calls it. It returns once the other members have polled.
        """
        arguments = [command] if isinstance(command, (str, os.PathLike)) else command
        count = checks.integer(count, "count", 1)
        if isinstance(names, str):
            raise TypeError(f"names must be a list of strings, such as [{names!r}]")
        labels = tuple(checks.text(name, "each name").encode() for name in names or ())
        if names is not None and len(labels) != count:
            raise ValueError(f"{len(labels)} names were given for {count} processes")
        encoded = tuple(map(os.fsencode, arguments))
        self._changing(lambda: self._job.spawn(encoded, count, labels))

    def remove(self, rank: int) -> None:
        """Remove that member. One member calls it; it returns once the others have polled."""
        rank = checks.integer(rank, "the rank")
        self._changing(lambda: self._job.evict(rank))

    def leave(self) -> None:
        """Remove this member, if it is one. Call ``close`` afterwards."""
        if self._job.rank >= 0:
            self.remove(self._job.rank)

    def poll(self) -> bool:
        """Take part in one change if one is waiting, and return whether there was one."""
        return self._changing(self._job.poll)

    def close(self) -> None:
        """Wait until every member has closed the job, and free it."""
        if self._generation is None:
            return
        self._changing(self._job.end)
        self._generation = None
        try:
            self._job.close()
        finally:
            _free(self._comm)
