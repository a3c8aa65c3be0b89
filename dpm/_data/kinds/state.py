"""``world.state``: values that every member holds alike."""

import copy
from typing import Any

from dpm import _core
from dpm._base import exact_pickles, mpi_library, payloads
from dpm._data import parts
from dpm._data.kind import Kind, Scope

Pickles = dict[str, bytes]


class Values(Kind[Any]):
    """The value of each field."""

    noun = "state"
    field = "the field {!r} of world.state"

    def __init__(self) -> None:
        super().__init__()
        self._arriving: Pickles = {}  # on a joiner, until the move is over

    def summarize(self) -> Pickles:
        return {n: exact_pickles.dumps(self[n], self.field.format(n)) for n in sorted(self)}

    def reconcile(self, job: _core.Job, summary: Pickles, occasion: str) -> str | None:
        """Equal values may have different pickles, so compare the values with rank 0's."""
        roots = mpi_library.large(job.inner).bcast(self.introduce(summary))
        problem = None
        for name in {**roots, **self}:
            if name not in roots or name not in self:
                problem = f"only one of ranks 0 and {job.rank} has it"
            elif roots[name] != summary[name] and not payloads.matches(self[name], roots[name]):
                first, own = f"{payloads.loads(roots[name])!r:.200}", f"{self[name]!r:.200}"
                problem = f"rank 0 has {first}, but rank {job.rank} has {own}"
                if first == own:
                    problem = f"ranks 0 and {job.rank} have different values that both begin {own}"
            if problem:
                return (
                    f"members disagree on {self.field.format(name)}: {problem}. State must "
                    "be the same everywhere; keep per-member values in a tally or in rows"
                )
        return None

    def introduce(self, summary: Pickles) -> Pickles:
        return {name: summary[name] for name in self}  # in the order of their declaration

    def join(self, introduction: Pickles) -> None:
        self._arriving = introduction

    def finish_move(self, received: list[Any]) -> None:
        for name, pickled in self._arriving.items():
            self[name] = payloads.loads(pickled)
        self._arriving = {}

    def save(self, part: parts.Part, summary: Pickles) -> None:
        part.values[self.noun] = self.introduce(summary)

    def load(self, source: parts.Source) -> None:
        for name, pickled in source.values.get(self.noun, {}).items():
            self[name] = payloads.loads(pickled)


KIND = Values


class State:
    """A handle to the replicated values, which are its attributes."""

    __module__ = "dpm._values"  # see _pickled_names.py
    __slots__ = ("__scope",)
    __scope: Scope

    def __init__(self, scope: Scope, name: str) -> None:
        object.__setattr__(self, "_State__scope", scope)

    def __fields(self) -> dict[str, Any]:
        self.__scope.check("world.state")
        return self.__scope.data[Values]  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_State__")) or name not in (fields := self.__fields()):
            raise AttributeError(f"world.state has no field {name!r}")
        return fields[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self.__fields()[name] = value

    def __delattr__(self, name: str) -> None:
        getattr(self, name)
        del self.__fields()[name]

    def __dir__(self) -> list[str]:
        return list(self.__fields())

    def __repr__(self) -> str:
        return f"<dpm state {self.__scope.data[Values] if self.__scope.ok else ''}>"


def declare(scope: Scope, initial: dict[str, Any]) -> State:
    for name, value in initial.items():
        if name not in scope.data[Values]:
            scope.data[Values][name] = unshared(value)
    return scope.handle("all of the state", "", State)


def unshared(value: Any) -> Any:
    """Copy a value that the caller may go on to change, where it can be copied."""
    try:
        return copy.deepcopy(value)
    except Exception:
        return value  # A resize will report that it cannot be pickled either.
