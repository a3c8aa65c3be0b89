"""What a kind of declared data gives to a checkpoint, and what it reads one through."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from numpy.typing import NDArray

Spans = list[dict[str, Any]]  # in a manifest: each a "file", and its rows from "start" to "stop"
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


def overlaps(spans: Spans, start: int, stop: int) -> Iterator[tuple[str, int, int, int]]:
    """Give each file that has some of those rows, its first row, and the range that it has."""
    for span in spans:
        if (low := max(start, span["start"])) < (high := min(stop, span["stop"])):
            yield span["file"], span["start"], low, high


def count_rows(name: str, spans: Spans, size: int) -> int:
    edges = [0, *(span["stop"] for span in spans)]
    if len(spans) != size or edges != sorted(edges) or edges[:-1] != [s["start"] for s in spans]:
        raise ValueError(f"the parts of {name!r} are not one for each member, end to end")
    return edges[-1]
