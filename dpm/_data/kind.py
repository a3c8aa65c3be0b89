"""The interface of a kind of declared data, and the scope in which its handles are valid.

The store, the move, checkpoints and snapshots use a kind only through ``Kind``.
"""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar, TypeVar

from dpm import _core
from dpm._data.parts import Part, Shapes, Source

_T = TypeVar("_T")

# By a kind's noun, the objects that it sends, each under its receiver's rank in job.transit.
Outbox = dict[str, dict[int, Any]]


class Kind(dict[str, _T]):
    """One member's data of one kind, by name. Each method does nothing unless overridden.

    A snapshot pickles this object as it is.
    """

    noun: ClassVar[str]
    has_npy_files: ClassVar[bool] = False  # in a checkpoint; their names start with the noun
    must_be_saved: ClassVar[bool] = False  # whether a checkpoint that lacks a name is refused

    def names(self) -> Iterable[str]:
        """Return what has been declared."""
        return self.keys()

    def keep_only(self, names: set[str]) -> None:
        for name in self.keys() - names:
            del self[name]

    def enter(self, job: _core.Job) -> None:
        """Tell the core of this data: at each entry, and after data was loaded or dropped."""

    # Before every move, checkpoint and snapshot, the members compare their summaries.

    def summarize(self) -> Any:
        """Return what must pickle alike on all members, or raise if the data cannot move."""

    def reconcile(self, job: _core.Job, summary: Any, occasion: str) -> str | None:
        """Some kind's summaries differ. Mend this kind's difference, or describe it. Collective."""

    # A move. These calls come in this order, and all lengthen the pause.

    def introduce(self, summary: Any) -> Any:
        """On the old rank 0, return what joiners need. It must unpickle without the user's code."""

    def join(self, introduction: Any) -> None:
        """On a joiner, take what ``introduce`` returned."""

    def move(self, job: _core.Job, outbox: Outbox) -> None:
        """Move buffers, and leave objects in the outbox. Collective over ``job.transit``.

        All kinds' objects share one exchange, so all processes or none must add this kind's noun.
        """

    def finish_move(self, received: list[Any]) -> None:
        """In the new world, take the objects that came, in the order of their senders."""

    # A checkpoint, whose format is in docs/checkpoints.md.

    def save(self, part: Part, summary: Any) -> Any:
        """Add this member's data to the part, and return what ``describe`` needs to know of it."""

    def describe(self, saved: list[Any]) -> dict[str, Any]:
        """Return this kind's keys of the manifest, given what ``save`` returned on each rank."""
        return {}

    @staticmethod
    def manifest_form(parts_form: Any) -> dict[str, Any]:
        """Return the form of those keys, given that of a list of files and their rows."""
        return {}

    @staticmethod
    def find_files(manifest: dict[str, Any]) -> Shapes:
        """Return the files that those keys name. Raise ValueError if the keys are at odds."""
        return {}

    def load(self, source: Source) -> None:
        """Read this member's data, in a world of any size."""

    def finish_load(self, job: _core.Job) -> None:
        """All members have read a checkpoint or a snapshot. Collective."""


class Scope:
    """What declarations and handles need of one entry of the user's function."""

    def __init__(self, job: _core.Job, data: dict[type, Any]) -> None:
        self.job, self.rank, self.size = job, job.rank, job.size
        self.data = data  # each subclass of Kind, with its instance
        self.ok = True  # whether check() would pass for certain
        # Until a resumed run is back in its loop, a mismatch is blamed on the checkpoint.
        self.explain_mismatch: Callable[[str], Exception] | None = None
        self._handles: dict[tuple[object, str], Any] = {}

    def check(self, what: str) -> None:
        """Raise unless ``what`` may be used now."""
        raise NotImplementedError

    def handle(self, make: Callable[["Scope", str], _T], name: str) -> _T:
        """Return this entry's one handle of that class and name."""
        if (make, name) not in self._handles:
            self._handles[make, name] = make(self, name)
        return self._handles[make, name]  # type: ignore[no-any-return]
