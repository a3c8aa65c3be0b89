"""The program's restart files: when they are whole, and copies of the last good ones."""

from __future__ import annotations

import contextlib
import fcntl
import glob
import os
import shutil
import signal
import tempfile
import time
from collections.abc import Collection, Sequence
from pathlib import Path

from dpm._base.stderr import say
from dpm._supervisor.applications import state

Save = dict[str, state.Signature]  # by path

_QUIET_SECONDS = 2.0  # after which files that no rank has open count as whole
_NOTE_SECONDS = 20.0  # between two notes that a save is under way


def find_time(save: Save) -> float | None:
    return max((changed_ns / 1e9 for _, changed_ns in save.values()), default=None)


def _find_closed_inode(path: str) -> int | None:
    """Return None unless the kernel knows that nobody has it open for writing."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # SIGIO would be fatal
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        return os.fstat(file.fileno()).st_ino
    return None


class Saves:
    """``latest`` is the newest whole save, and ``proven`` the last that a launch went on from."""

    def __init__(self, patterns: Sequence[str], others: Collection[str], home: Path) -> None:
        """``others`` are files that are no part of a save, even if a pattern matches."""
        self._patterns, self._home = patterns, home
        self._others = set(map(os.path.relpath, others))
        self._copies, self._record = home / "saves", home / "saves.json"
        self._copies.mkdir(exist_ok=True)
        facts, found = state.load(self._record), self.find()
        self.latest: Save = facts.get("latest", {})
        self.proven: Save = facts.get("proven", {})
        self._seen, self._seen_at = found, 0.0
        self._seen_step: int | None = None
        self._noted_at = 0.0
        self._inode: int | None = None  # of a save that is one file
        newest = find_time(found)
        if newest is None:  # the user starts afresh
            self.latest = self.proven = {}
        elif found != self.latest and newest < facts.get("saving_at", 0) + 3 * _NOTE_SECONDS:
            self.restore(self.latest)  # the last run was killed during a save
        self.keep()

    def spell(self) -> str:
        return ", ".join(self._patterns)

    def absolute_patterns(self) -> list[str]:
        """For fnmatch, to which a star stands for slashes too."""
        here = glob.escape(os.getcwd())
        whole = [os.path.join(here, it) for it in self._patterns]
        whole = [*map(os.path.normpath, whole), *map(os.path.realpath, whole)]
        return [*whole, *(f"{it}/*" for it in whole)]

    def find(self) -> Save:
        """Return the files as they are now. A folder stands for all that is in it."""
        paths = [
            path
            for pattern in self._patterns
            for match in (pattern, *glob.glob(pattern))
            for path in (match, *glob.glob(f"{glob.escape(match)}/**", recursive=True))
        ]
        files = set(map(os.path.relpath, filter(os.path.isfile, paths))) - self._others
        return {path: found for path in files if (found := state.signature(path))}

    def _copy_of(self, path: str, save: Save) -> Path:
        return self._copies / state.digest(path, save[path])

    def _write_record(self, saving_at: float = 0.0) -> None:
        facts = {"latest": self.latest, "proven": self.proven, "saving_at": saving_at}
        state.store(self._record, facts)
        self._noted_at = saving_at
        needed = {self._copy_of(path, it) for it in (self.latest, self.proven) for path in it}
        for stale in set(self._copies.iterdir()) - needed:
            stale.unlink()

    def keep(self) -> bool:
        """Make the files the latest save, unless they change meanwhile. Return whether they are."""
        save = self.find()
        try:
            for path in save:
                if not (copy := self._copy_of(path, save)).exists():
                    state.copy(path, copy)
        except FileNotFoundError:
            return False
        if self.find() != save:
            return False
        self.latest = self._seen = save
        self._write_record()
        return True

    def prove(self, origin: Save) -> None:
        """A launch has gone on from that save, so that no other is needed."""
        if self.latest != origin:
            aside = Path(tempfile.mkdtemp(prefix="dpm-rejected-", dir="."))
            for path in self.latest:
                state.copy(self._copy_of(path, self.latest), aside / path.replace(os.sep, "_"))
            say(f"the save from which the program could not go on is now in {aside.name}")
        self.latest = self.proven = origin
        self._write_record(self._noted_at)

    def _is_replaced(self, path: str) -> bool:
        """Whether another file has been renamed to it, which a program does once that is whole."""
        before, inode = self._inode, _find_closed_inode(path)
        self._inode = inode or before
        return bool(before and inode and before != inode)

    def is_new_and_whole(self, before: Save, step: int, is_open: bool) -> bool:
        """Look at the files of a running program. It does not report steps while it saves.

        ``step`` must have been read just before, and never goes down.
        """
        found, now = self.find(), time.monotonic()
        if found == before or not found:
            return False
        if time.time() > self._noted_at + _NOTE_SECONDS:
            self._write_record(time.time())
        if len(found) == 1 and not is_open and self._is_replaced(*found):
            return True
        if found != self._seen or is_open:
            self._seen, self._seen_at, self._seen_step = found, now, None
            return False
        if self._seen_step is None:  # the step before may be from before the save
            self._seen_step = step
        return step > self._seen_step or now > self._seen_at + _QUIET_SECONDS

    def discard(self) -> None:
        """The job has finished."""
        self._record.unlink()
        for folder in self._copies, *self._home.glob("unfinished-*"):
            shutil.rmtree(folder)

    def restore(self, save: Save) -> None:
        """Make the files those of that save. Any others are moved into dpm's folder."""
        found = self.find()
        others = [path for path in found if found[path] != save.get(path)]
        unknown = [path for path in others if not self._copy_of(path, found).exists()]
        if unknown:
            aside = Path(tempfile.mkdtemp(prefix="unfinished-", dir=self._home))
            for path in unknown:
                shutil.move(path, aside / path.replace(os.sep, "_"))
            instead = ", and the last good save is back" if save else ""
            names = ", ".join(sorted(unknown)[:3])
            say(f"{names} may be unfinished. It is now in {os.path.relpath(aside)}{instead}")
        for path in others:
            Path(path).unlink(missing_ok=True)
        for path in save:
            if found.get(path) != save[path]:
                Path(path).parent.mkdir(parents=True, exist_ok=True)
                state.copy(self._copy_of(path, save), Path(path))
        self._write_record()
