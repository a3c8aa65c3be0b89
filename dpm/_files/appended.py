"""Cutting a file back to where it was at a save, so that repeated steps add their lines once."""

import contextlib
import glob
import itertools
import json
import os
import shutil
from collections.abc import Mapping

import xxhash
from dpm._base.stderr import say

Mark = tuple[int, str]  # a file's length, and a hash of the two ends of that much
Marks = dict[str, Mark]  # by path

EMPTY: Mark = 0, xxhash.xxh3_64_hexdigest(b"")
UNCUTTABLE: Mark = 0, ""  # no file matches it
_END_BYTES = 1 << 16
_CUT = ".cut-at-"


def _hash_ends(descriptor: int, length: int) -> str:
    count = min(length, _END_BYTES)
    ends = os.pread(descriptor, count, 0) + os.pread(descriptor, count, length - count)
    return xxhash.xxh3_64_hexdigest(ends)


def mark(path: str) -> Mark:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        length = os.fstat(file.fileno()).st_size
        return length, _hash_ends(file.fileno(), length)
    return EMPTY


def _cut(path: str, saved: Mark) -> None:
    length, digest = saved
    with open(path, "r+b") as file:
        if _hash_ends(file.fileno(), length) != digest:
            return
        first = f"{path}{_CUT}{length}"
        names = itertools.chain([first], (f"{first}.{number}" for number in itertools.count(2)))
        with open(name := next(it for it in names if not os.path.lexists(it)), "xb") as rest:
            file.seek(length)
            shutil.copyfileobj(file, rest)
        file.truncate(length)
    path, name = map(os.path.relpath, (path, name))
    say(f"cut {path} back to the saved step. The rest is in {name}")


def _extend(path: str, saved: Mark) -> bool:
    """Take back what the resume of an earlier run has cut off, where runs share the file."""
    length, digest = saved
    for name in glob.glob(f"{glob.escape(path)}{_CUT}[0-9]*"):
        start = int(name.rpartition(_CUT)[2].partition(".")[0])
        with open(name, "rb") as rest, open(path, "a+b", buffering=0) as file:
            if start <= (end := os.fstat(file.fileno()).st_size):
                rest.seek(end - start)
                file.write(rest.read(length - end))
                if _hash_ends(file.fileno(), length) == digest:
                    return True
                file.truncate(end)
    return False


def cut_back(marks: Mapping[str, Mark]) -> None:
    """A file that no longer begins as it did is left alone."""
    for path, saved in marks.items():
        try:
            length = os.path.getsize(path) if os.path.exists(path) else 0
            if length > saved[0]:
                _cut(path, saved)
            elif length < saved[0] and not (os.path.exists(path) and _extend(path, saved)):
                say(f"{os.path.relpath(path)} has lost lines that were there at the saved step")
        except (OSError, ValueError) as error:
            raise ValueError(f"{path} cannot be cut back to the saved step: {error}") from None


def portable(path: str, home: str) -> str:
    """A run's folder may be moved or copied before it is resumed."""
    return path.removeprefix(home + os.sep) if home else path


class Journal:
    """How long each file was when the job first appended to it.

    A checkpoint or a snapshot knows nothing of a file that the job has opened only since.
    """

    def __init__(self, path: str, home: str) -> None:
        self._path, self._home = path, home

    def add(self, path: str, first: Mark) -> None:
        with contextlib.suppress(OSError), open(self._path, "a") as file:  # a save will report it
            file.write(json.dumps([portable(path, self._home), *first]) + "\n")

    def read(self) -> Marks:
        found: Marks = {}
        with contextlib.suppress(OSError, ValueError, TypeError), open(self._path) as file:
            for name, length, digest in map(json.loads, file):
                path, first = os.path.join(self._home, name), (int(length), str(digest))
                found[path] = min(first, found.get(path, first))
        return found

    def clear(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._path)
