"""The interface of a kind of declared data, and the scope in which its handles are valid.

The store, the move, checkpoints and snapshots use a kind only through ``Kind``.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, TypeVar

from dpm import _core
from dpm._base.errors import UsageError
from dpm._data.datum import Datum
from dpm._fingerprint import graph

_T = TypeVar("_T")

# By a kind's noun, the objects that it sends, each under its receiver's rank in job.transit.
Outbox = dict[str, dict[int, Any]]
Names = set[tuple[str, str]]  # each a kind's noun and a name
Checksums = dict[tuple[str, str], int]  # by those


class Kind(dict[str, _T]):
    """One member's data of one kind, by name. Each method does nothing unless overridden."""

    noun: ClassVar[str]
    is_split: ClassVar[bool] = False  # among the members; a checkpoint must then have each name
    is_lent: ClassVar[bool] = False  # what is bound can be read and written without dpm hearing

    def __init__(self) -> None:
        self.bound: dict[str, Any] = {}  # by name, what this entry's declaration has lent to dpm

    def names(self) -> Iterable[str]:
        """Return what has been declared."""
        return self.keys()

    def keep_only(self, names: set[str]) -> None:
        for held in (self, self.bound):
            for name in held.keys() - names:
                del held[name]

    def drop(self, name: str, is_replayed: bool) -> None:
        """If an entry only replays the drop, the data is that which was declared after it."""
        self.bound.pop(name, None)
        if not is_replayed:
            self.keep_only(set(self.names()) - {name})

    def enter(self, job: _core.Job) -> None:
        """Tell the core of this data: at each entry, and after data was loaded or dropped."""

    def checksum(self, name: str) -> int:
        """Return a number that changes with this member's data."""
        return graph.checksum(self.get(name))

    def whole(self, job: _core.Job, name: str) -> Any:
        """Return on rank 0 the data of all members. Collective."""
        return self[name]

    def comparable(self, job: _core.Job, name: str) -> Any:
        """Return on rank 0 the whole in a form that is the same at every size. Collective."""
        return self.whole(job, name)

    # What is bound, from a pause between two steps to the end of the entry.

    def rebind(self, earlier: dict[str, Any]) -> None:
        """A cluster's job has ended. Data that outlasts it goes back to what was bound before."""
        self.bound = {name: it for name, it in earlier.items() if name in self}

    def lent(self) -> Iterable[tuple[str, Any]]:
        """Give each name with the caller's objects that its declaration refills.

        A fingerprint knows those by the name alone, so their changes raise no doubt.
        """
        return ()

    def refresh(self, job: _core.Job) -> bool:
        """Before an inspection, return whether the set-up must be rehearsed again. Collective."""
        return False

    def freeze(self, job: _core.Job) -> None:
        """A rehearsal is about to end, so checksums may no longer ask the caller. Collective."""

    def collect(self, job: _core.Job, is_for_move: bool) -> None:
        """Ask the caller's functions for what the move or the save will need. Collective."""

    def detach(self) -> None:
        """The function is about to be left, and may then free its memory."""

    def unbind(self) -> None:
        """The function has been left."""
        self.bound.clear()

    # Every move, checkpoint, snapshot and handover goes through the core's store.

    def pack(self, is_for_move: bool) -> list[Datum]:
        """Return this member's data, uncopied, or raise if it cannot move."""
        return []

    def summarize(self, packed: list[Datum]) -> Any:
        """Return what must pickle alike on all members."""

    def reconcile(self, job: _core.Job, packed: list[Datum], occasion: str) -> str | None:
        """Some kind's summaries differ. Mend this kind's difference, or describe it. Collective."""

    def unpack(self, job: _core.Job, data: list[Datum]) -> None:
        """Take what has come to this member, in a world of any size."""

    # In a move, Python objects that are one member's own go only where they must.

    def introduce(self) -> Any:
        """On the old rank 0, return what joiners need for ``send_objects``."""

    def join(self, introduction: Any) -> None:
        """On a joiner, take what ``introduce`` returned."""

    def send_objects(self, job: _core.Job, outbox: Outbox) -> None:
        """All processes or none must add this kind's noun. Collective over ``job.transit``."""

    def receive_objects(self, objects: Any) -> None:
        """In the new world, take those of one sender after another."""


class Scope:
    """What declarations and handles need of one entry of the user's function."""

    is_rehearsal = False

    def __init__(self, job: _core.Job, data: dict[type, Any]) -> None:
        self.job, self.rank, self.size = job, job.rank, job.size
        self.data = data  # each subclass of Kind, with its instance
        self.ok = True  # whether check() would pass for certain
        # Until a resumed run is back in its loop, a mismatch is blamed on the checkpoint.
        self.explain_mismatch: Callable[[str], Exception] | None = None
        self.borrowed: Names = set()  # what outlasts the running function, as in a cluster
        self.watched: Checksums = {}  # the data, before code that must not change it
        # Outside the steps, this hears of data whose values are about to be read or written.
        self.on_use: Callable[[Kind[Any], str], None] | None = None
        self._handles: dict[tuple[str, str], Any] = {}

    def check(self, what: str) -> None:
        """Raise unless ``what`` may be used now."""
        raise NotImplementedError

    def note_data(self) -> None:
        """Tell the core of the declared data, after some was loaded, dropped or laid out anew."""
        raise NotImplementedError

    def note_move(self, bytes_moved: int) -> None:
        """A declaration has moved data between the members."""
        raise NotImplementedError

    def count_steps(self) -> int:
        """Return the steps that all loops have begun."""
        raise NotImplementedError

    def is_scratch(self, name: str) -> bool:
        """Whether ``world.scratch`` has had that name."""
        raise NotImplementedError

    def may_repeat_drop(self, name: str) -> bool:
        """Whether the entry may yet come to a drop of that name which the job has already made."""
        raise NotImplementedError

    def will_repeat_drop(self, name: str) -> bool:
        """Whether it surely will, so that a declaration of that name is of data that is gone."""
        raise NotImplementedError

    @contextlib.contextmanager
    def rearranging(self, kind: Kind[Any], name: str) -> Iterator[None]:
        """Keep what a declaration does to the data from counting as the user's change."""
        if name not in kind:
            self.watched.pop((kind.noun, name), None)
        key = kind.noun, name
        is_unchanged = key in self.watched and self.watched[key] == kind.checksum(name)
        yield
        if is_unchanged:
            self.watched[key] = kind.checksum(name)
        elif key in self.watched:
            self.watched[key] = -1  # which no checksum is

    def has_handle(self, noun: str, name: str) -> bool:
        return (noun, name) in self._handles

    def handle(self, noun: str, name: str, make: Callable[["Scope", str], _T]) -> _T:
        """Return this entry's one handle to that data."""
        if (noun, name) not in self._handles:
            self._handles[noun, name] = make(self, name)
        return self._handles[noun, name]  # type: ignore[no-any-return]

    def forget(self, dropped: Names) -> None:
        """Make the handles to that data raise."""
        for key in dropped & self._handles.keys():
            self._handles.pop(key)._scope = _Dropped


class _Dropped:
    """Stands for the scope in a handle whose data is gone."""

    ok, on_use = False, None

    @staticmethod
    def check(what: str) -> None:
        raise UsageError(f"{what} has been dropped; declare it anew for a new handle")
