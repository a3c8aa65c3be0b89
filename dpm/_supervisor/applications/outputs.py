"""Sets aside the output that a relaunch overwrites.

Nothing tells beforehand which files those are. So dpm copies what the last launch has written,
and drops each copy once the program has merely added to the original.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from dpm._base.stderr import say
from dpm._supervisor.applications import state

_DEPTH = 2  # of folders below the working directory
_PIECE_BYTES = 2**20
_EARLIER_RUN_SECONDS = 24 * 3600  # before its save, from when files count as its output
# Once could be a header that was written again. Twice, from other saves, is appending.
_CONTINUATIONS_TO_TRUST = 2


def _changed_files(folder: str, since_ns: int, depth: int) -> Iterator[str]:
    with contextlib.suppress(OSError):
        entries = list(os.scandir(folder))
        if depth < _DEPTH and any(it.name.startswith(state.PREFIX) for it in entries):
            return  # another job's
        for entry in entries:
            with contextlib.suppress(OSError):
                if entry.name.startswith("."):
                    continue
                if entry.is_file() and entry.stat().st_mtime_ns >= since_ns:
                    yield entry.path
                elif entry.is_dir() and depth:
                    yield from _changed_files(entry.path, since_ns, depth - 1)


def _normalize(path: str) -> str:
    return os.path.relpath(os.path.realpath(path))


def _begins_with(path: str, start: Path) -> bool:
    with contextlib.suppress(OSError), open(path, "rb") as whole, start.open("rb") as part:
        pieces = iter(lambda: part.read(_PIECE_BYTES), b"")
        return all(whole.read(len(piece)) == piece for piece in pieces)
    return False


def _free_name(path: Path) -> Path:
    names = (path.with_name(f"{path.stem}.part{n:04}{path.suffix}") for n in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


class Outputs:
    def __init__(self, home: Path, saved_at: float | None) -> None:
        """``saved_at`` is the time of the save from which the job goes on, if any."""
        self._home, self._copies, self._record = home, home / "outputs", home / "outputs.json"
        self._copies.mkdir(exist_ok=True)
        self._mark = home / "launched"  # its time is by the file server's clock
        facts = state.load(self._record)
        self._held: dict[str, state.Signature] = facts.get("held", {})
        self._continued: dict[str, list[str]] = facts.get("continued", {})  # from which saves
        self._origin: str | None = facts.get("origin")  # the save of the last launch
        self._written: set[str] = set(facts.get("written", ()))  # by the last `dpm run`
        if saved_at is None:  # the user starts afresh
            self._written = set()
            self._mark.unlink(missing_ok=True)
        elif not facts:  # the job was begun without dpm
            since_ns = int((saved_at - _EARLIER_RUN_SECONDS) * 1e9)
            self._written = set(map(_normalize, _changed_files(".", since_ns, _DEPTH)))

    def _write_record(self) -> None:
        facts = {"held": self._held, "continued": self._continued, "origin": self._origin}
        state.store(self._record, facts | {"written": [*self._written]})

    def _find_written(self) -> set[str]:
        """The ranks' parents see long-open files anywhere, and a search finds the others."""
        if not self._mark.exists():
            return self._written
        since_ns = self._mark.stat().st_mtime_ns
        lists = [it.read_bytes() for it in self._home.glob("launch-*/outputs/*")]
        seen = {os.fsdecode(path) for it in lists for path in it.split(b"\0")}
        paths = {*filter(os.path.isfile, seen), *_changed_files(".", since_ns, _DEPTH)}
        return set(map(_normalize, paths))

    def protect(self, origin: str | None, others: Collection[str]) -> None:
        """Call it before each launch, with a digest of its save, and what is no output."""
        self.settle()
        if origin is None:
            self._continued = {}
        for path in self._find_written() - self._held.keys() - set(map(_normalize, others)):
            is_appended = len(self._continued.get(path, ())) >= _CONTINUATIONS_TO_TRUST
            if not is_appended and (found := state.signature(path)) and found[0]:
                with contextlib.suppress(FileNotFoundError):
                    state.copy(path, self._copies / state.digest(path))
                    self._held[path] = found
        self._origin = origin
        self._write_record()
        self._mark.touch()

    def close(self) -> None:
        """Leave only the names of the output, for a ``dpm run`` that goes on with the job."""
        self.settle()
        self._written, self._held = self._find_written() | self._held.keys(), {}
        self._write_record()
        self._mark.unlink(missing_ok=True)
        shutil.rmtree(self._copies)

    def settle(self) -> None:
        """Deal with the copies whose originals the program has touched."""
        for path, before in list(self._held.items()):
            copy, now = self._copies / state.digest(path), state.signature(path)
            if now == before:
                continue
            origins = self._continued.pop(path, [])
            if now and _begins_with(path, copy):
                copy.unlink()
                if self._origin and now[0] > before[0]:
                    self._continued[path] = list({*origins, self._origin})
            else:
                with contextlib.suppress(FileNotFoundError):
                    shutil.move(copy, kept := _free_name(Path(path)))
                    say(f"{path} was begun again, so its earlier content is now {kept}")
            del self._held[path]
            self._write_record()
