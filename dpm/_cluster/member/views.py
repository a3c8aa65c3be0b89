"""Letting the caller look at the members' data, also while a job runs."""

import contextlib
import inspect
import pickle
import threading
from typing import Any

from dpm import _core
from dpm._base import checks, mpi_library
from dpm._base.errors import is_refusal
from dpm._cluster.member.connection import ClusterConnection
from dpm._cluster.member.namespace import Namespace
from dpm._cluster.messages import Complete, Completions, Peek, Peeked
from dpm._cluster.wire import Packed
from dpm._core import PEEK
from dpm._data.history import Change
from dpm._data.kinds.array.blocks import Blocks
from dpm._data.kinds.array.handle import Array
from dpm._data.kinds.items.holdings import Holdings
from dpm._data.kinds.rows.handle import Rows
from dpm._data.kinds.rows.shares import Shares
from dpm._driver.observer import Observer
from dpm._world.entry import Entry
from dpm._world.loops import Loops

_KINDS = {Array: Blocks, Rows: Shares}  # by the class of the handle


def _attribute(holder: Any, name: str) -> Any:
    """A property of the user's might communicate, so only dpm's own are called."""
    if type(holder).__module__.partition(".")[0] == "dpm":
        return getattr(holder, name)
    return inspect.getattr_static(holder, name)


class Views(Observer):
    def __init__(self, job: _core.Job, connection: ClusterConnection, namespace: Namespace) -> None:
        self._job, self._connection, self._namespace = job, connection, namespace
        self._peeks: list[Peek] = []  # that have come for the running job
        self._is_first = False  # other threads cannot ask the job for its rank
        connection.handlers |= {Peek: self._note_peek, Complete: self._complete_apart}

    # ---- In other threads ----

    def _note_peek(self, peek: Peek) -> None:
        if self._is_first:
            self._peeks.append(peek)
            self._job.raise_flags(PEEK)

    def _complete_apart(self, asked: Complete) -> None:
        threading.Thread(target=self._complete, args=(asked,), daemon=True).start()

    def _complete(self, asked: Complete) -> None:
        variables, names = self._namespace.variables, []
        with contextlib.suppress(Exception):
            holder = variables[asked.path[0]] if asked.path else None
            for name in asked.path[1:]:
                holder = _attribute(holder, name)
            names = dir(holder) if asked.path else list(variables)
        self._connection.send(Completions(asked.ticket, names))

    # ---- In the main thread ----

    def _find(self, name: str) -> tuple[type, str] | None:
        """Return the kind and the name of the data that the caller means, if it is declared."""
        variables, data = self._namespace.variables, self._entry.data
        found = [(kind, name) for kind in (*_KINDS.values(), Holdings)]
        if name in variables:
            kind = _KINDS.get(type(variables[name]))
            found = [(kind, variables[name]._name)] if kind else []
        return next(((kind, name) for kind, name in found if name in data[kind]), None)

    def gather(self, name: str, is_between_steps: bool = False) -> Packed | None:
        """Return None unless it is declared, and on rank 0 the pickled whole. Collective."""
        job = self._job
        checks.agree(job, "cluster[...]")
        if not (found := mpi_library.wrap(job.inner).bcast(self._find(name))):
            return None
        if is_between_steps:
            self._entry.collect()
        try:
            whole = self._entry.data[found[0]].whole(job, found[1])
            return self._namespace.unpacker.pack(name, whole)
        except (MemoryError, TypeError) as error:  # which is no reason to end a job
            if not is_refusal(error):
                raise
            return pickle.dumps(error)

    def enter(self, entry: Entry, loops: Loops) -> "Views":
        self._entry, self._is_first = entry, entry.rank == 0
        return self

    def park(self) -> None:
        self._is_first = False

    def open(self, name: str, step: int, count: int | None, change: Change | None) -> None:
        pass

    def update(self, step: int, flags: int) -> None:
        job = self._job
        if flags & PEEK:
            checks.agree(job, "cluster[...]")
            come = [self._peeks.pop(0) for _ in range(len(self._peeks))]
            wanted = [peek for peek in come if peek.number == self._connection.number]
            for peek in mpi_library.wrap(job.inner).bcast(wanted):
                pickled = self.gather(peek.name, is_between_steps=True)
                if pickled is not None and job.rank == 0:
                    self._connection.send(Peeked(peek.ticket, pickled))
        elif self._peeks:  # the job forgets its flags between commands
            job.raise_flags(PEEK)

    def close(self, step: int, resumes: bool) -> None:
        pass
