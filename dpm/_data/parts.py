"""What a kind of declared data gives to a checkpoint, and what it reads one through."""

from collections.abc import Callable
from typing import Any, NamedTuple

from numpy.typing import NDArray

Spans = list[dict[str, Any]]  # in a manifest: each a "file", and its indices from "start" to "stop"
# By file, the shape of its array or None. It ends in ... if only the number of rows is known.
Shapes = dict[str, tuple[Any, ...] | None]


def member_file(rank: int) -> str:
    return f"member-{rank}.pickle"


class Part(NamedTuple):
    """What one member is about to write."""

    rank: int
    arrays: dict[str, NDArray[Any]]  # by the name of its .npy file
    own: dict[str, Any]  # for its member_file, which is left out if every value is empty
    values: dict[str, Any]  # for values.pickle, which rank 0 alone writes
    dtypes: dict[str, Any]  # for that too: .npy drops a dtype's metadata and alignment


class Source(NamedTuple):
    """A sound checkpoint, as the member of that ``rank`` among ``size`` reads it."""

    rank: int
    size: int
    manifest: dict[str, Any]
    values: dict[str, Any]
    dtypes: dict[str, Any]  # may be empty, and then the .npy files give them
    map_array: Callable[[str], NDArray[Any]]
    unpickle: Callable[[str], Any]

    def copy(self, target: NDArray[Any], file: str, index: Any) -> None:
        """Copy as bytes, since the file may give its items another dtype."""
        if target.nbytes:
            raw = f"V{target.itemsize}"
            target.view(raw)[...] = self.map_array(file)[index].view(raw)
