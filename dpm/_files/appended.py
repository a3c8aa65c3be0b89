"""Cutting a file back to where it was at a save, so that repeated steps add their lines once."""

import contextlib
import itertools
import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

import xxhash
from dpm._base.stderr import say

Mark = tuple[int, str]  # a file's length, and a hash of the two ends of that much
Marks = dict[str, Mark]  # by path

_END_BYTES = 1 << 16


def _hash_ends(descriptor: int, length: int) -> str:
    count = min(length, _END_BYTES)
    ends = os.pread(descriptor, count, 0) + os.pread(descriptor, count, length - count)
    return xxhash.xxh3_64_hexdigest(ends)


def mark(path: str) -> Mark | None:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        length = os.fstat(file.fileno()).st_size
        return length, _hash_ends(file.fileno(), length)
    return None


EMPTY: Mark = 0, xxhash.xxh3_64_hexdigest(b"")


def _cut(path: str, saved: Mark) -> str | None:
    """Return the name of the file that has the part which was cut off, if there was one."""
    length, digest = saved
    with open(path, "r+b") as file:
        if os.fstat(file.fileno()).st_size <= length or _hash_ends(file.fileno(), length) != digest:
            return None
        names = (f"{path}.cut-{number}" for number in itertools.count(1))
        with open(name := next(it for it in names if not os.path.lexists(it)), "xb") as rest:
            file.seek(length)
            shutil.copyfileobj(file, rest)
        file.truncate(length)
        return name


def cut_back(marks: Mapping[str, Mark]) -> None:
    """A file that no longer begins as it did is left alone."""
    for path, saved in marks.items():
        with contextlib.suppress(FileNotFoundError):
            if rest := _cut(path, saved):
                shown = map(os.path.relpath, (path, rest))
                say("cut {} back to the saved step. The rest is in {}".format(*shown))


def portable(path: str) -> str:
    """A run's folder may be moved or copied before it is resumed."""
    return path.removeprefix(os.getcwd() + os.sep)


class Journal:
    """Beside the checkpoints, how long each file was when the job first appended to it.

    A checkpoint knows nothing of a file that the job has opened only since.
    """

    def __init__(self, root: Path) -> None:
        self._path = root / "dpm.appended"

    def add(self, path: str, first: Mark) -> None:
        with contextlib.suppress(OSError), self._path.open("a") as file:  # a save will report it
            file.write(json.dumps([portable(path), *first]) + "\n")

    def read(self) -> Marks:
        found: Marks = {}
        with contextlib.suppress(OSError, ValueError, TypeError), self._path.open() as file:
            for path, length, digest in map(json.loads, file):
                found.setdefault(os.path.abspath(path), (int(length), digest))
        return found

    def clear(self) -> None:
        self._path.unlink(missing_ok=True)
