"""What a kind of declared data gives to a checkpoint, and what it reads one through."""

import functools
import pickle
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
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


def as_bytes(array: NDArray[Any]) -> NDArray[Any]:
    """View the items as raw bytes, since a file may give them another dtype."""
    return array.view(f"V{array.itemsize}")


def map_array(path: Path) -> NDArray[Any]:
    # This lifts NumPy's limit on the header, which a wide dtype exceeds. A map holds no pickles.
    array: NDArray[Any] = np.load(path, mmap_mode="r", allow_pickle=True)
    return array


class Files:
    """The members' files in a folder. A handover may fetch them from memory instead."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.unpickle = functools.cache(self._unpickle)

    def _path(self, file: str) -> Path:
        return self._folder / file

    def _unpickle(self, file: str) -> Any:
        return pickle.loads(self._path(file).read_bytes())

    def shape(self, file: str) -> tuple[int, ...]:
        return map_array(self._path(file)).shape

    def dtype(self, file: str) -> np.dtype[Any]:
        return map_array(self._path(file)).dtype

    def copy(self, target: NDArray[Any], file: str, index: Any) -> None:
        if target.nbytes:
            self._copy(as_bytes(target), file, index)

    def _copy(self, target: NDArray[Any], file: str, index: Any) -> None:
        target[...] = map_array(self._path(file))[index].view(target.dtype)


class Source(NamedTuple):
    """Sound files, as the member of that ``rank`` among ``size`` reads them."""

    rank: int
    size: int
    manifest: dict[str, Any]
    values: dict[str, Any]
    dtypes: dict[str, Any]  # may be empty, and then the .npy files give them
    files: Files
