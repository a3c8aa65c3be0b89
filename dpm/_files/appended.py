"""Cutting a file back to where it was at a save, so that repeated steps add their lines once."""

import contextlib
import glob
import itertools
import json
import os
import shutil
from collections.abc import Container, Mapping

import xxhash
from dpm._base.errors import UsageError
from dpm._base.stderr import say

Mark = tuple[int, str]  # a file's length, and a hash of the two ends of that much
Marks = dict[str, Mark]  # by path
Losses = dict[str, list[str]]  # each file that the job has destroyed, with any new names of it

EMPTY: Mark = 0, xxhash.xxh3_64_hexdigest(b"")
ABSENT: Mark = 0, "-"  # which is less than any mark of a file that exists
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
    return EMPTY if os.path.lexists(path) else ABSENT


def _begins_as(path: str, saved: Mark) -> bool:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return _hash_ends(file.fileno(), saved[0]) == saved[1]
    return False


def _cut(path: str, saved: Mark) -> None:
    if not (_begins_as(path, saved) and os.path.getsize(path) > (length := saved[0])):
        return
    with open(path, "r+b") as file:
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


def find_renamed(marks: Mapping[str, Mark], losses: Losses, may_lose: bool) -> dict[str, str]:
    """Return where each file now is that the job has renamed since it was marked."""
    found = {}
    for path, names in losses.items():
        if not (saved := marks.get(path, EMPTY))[0] or _begins_as(path, saved):
            continue
        if name := next((it for it in names if _begins_as(it, saved)), None):
            found[path] = name
        elif not may_lose:
            name = os.path.relpath(path)
            raise UsageError(
                f"the job has removed or rewritten {name} since the save, so the steps that are "
                "repeated would continue a file that lacks the earlier lines. Start afresh, or "
                'pass resume="changed" to go on without them. If they are never needed, call '
                f'world.scratch("{name}")'
            )
    return found


def _take_back(path: str, name: str) -> None:
    """By a copy, since the program may hold the file open."""
    _cut(path, EMPTY)
    shutil.copyfile(name, path)
    os.unlink(name)
    say(f"moved {os.path.relpath(name)} back to {os.path.relpath(path)}, as at the saved step")


def cut_back(marks: Mapping[str, Mark], renamed: Mapping[str, str], held: Container[str]) -> None:
    """A file that no longer begins as it did is left alone, and one that is ``held`` open stays."""
    for path, saved in marks.items():
        try:
            if path in renamed:
                _take_back(path, renamed[path])
            length = os.path.getsize(path) if os.path.exists(path) else 0
            if saved == ABSENT and os.path.isfile(path):  # a step may give a new file a header
                _cut(path, EMPTY)
                if path not in held and not os.path.getsize(path):
                    os.unlink(path)
            elif length > saved[0]:
                _cut(path, saved)
            elif length < saved[0] and not (os.path.exists(path) and _extend(path, saved)):
                say(f"{os.path.relpath(path)} has lost lines that were there at the saved step")
        except (OSError, ValueError) as error:
            raise ValueError(f"{path} cannot be cut back to the saved step: {error}") from None


def portable(path: str, home: str) -> str:
    """A run's folder may be moved or copied before it is resumed."""
    return path.removeprefix(home + os.sep) if home else path


class Journal:
    """How long each file was when the job first appended to it, and which it has destroyed.

    A checkpoint or a snapshot knows nothing of a file that the job has opened only since.
    """

    def __init__(self, path: str, home: str) -> None:
        self._path, self._home = path, home

    def _write(self, path: str, *facts: object) -> None:
        with contextlib.suppress(OSError), open(self._path, "a") as file:  # a save will report it
            file.write(json.dumps([portable(path, self._home), *facts]) + "\n")

    def add(self, path: str, first: Mark) -> None:
        self._write(path, *first)

    def add_loss(self, path: str, target: str | None) -> None:
        self._write(path, *[portable(target, self._home)] if target else [])

    def read(self) -> tuple[Marks, Losses]:
        firsts, losses = Marks(), Losses()
        with contextlib.suppress(OSError, ValueError, TypeError), open(self._path) as file:
            for name, *facts in map(json.loads, file):
                path = os.path.join(self._home, name)
                if len(facts) == 2:
                    first = int(facts[0]), str(facts[1])
                    firsts[path] = min(first, firsts.get(path, first))
                else:
                    losses.setdefault(path, []).extend(os.path.join(self._home, it) for it in facts)
        return firsts, losses

    def clear(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._path)
