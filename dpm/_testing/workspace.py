"""Giving each trial the same files to start from, and finding those that it has written.

A trial works in a copy of the working directory, where even a C library's writing shows and does no
harm. Elsewhere, only what the journal has is put back. Other changes at the absolute paths that the
function names are compared, but never undone: they may be those of another program.
"""

import collections
import contextlib
import fnmatch
import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from dpm._testing.file_contents import Written
from dpm._testing.journal import Journal, Note, is_cache, is_within

_MOST_FILES, _MOST_BYTES = 1000, 256 << 20  # that are copied or watched of one folder

_Stamp = tuple[int, int, int]


def _stamp(path: str) -> _Stamp | None:
    """Return what changes when a file is written, or None if it is no ordinary file."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    is_file = stat.S_ISREG(status.st_mode)
    return (status.st_ino, status.st_size, status.st_mtime_ns) if is_file else None


def _list(folder: str) -> list[str]:
    try:
        return sorted(os.path.join(folder, name) for name in os.listdir(folder))
    except OSError:
        return []


def _is_tooling(path: str) -> bool:
    is_environment = any(os.path.exists(f"{path}/{it}") for it in ("pyvenv.cfg", "conda-meta"))
    return is_environment or is_cache(os.path.basename(path))


def _walk(top: str, home: str) -> Iterator[tuple[str, bool]]:
    """Give each path, the shallowest first, and whether it is among those that may be copied."""
    pending, files, size = collections.deque(_list(top)), _MOST_FILES, _MOST_BYTES
    while pending:
        if (path := pending.popleft()) == home:
            continue
        files -= 1
        if stamp := _stamp(path):
            fits = files >= 0 and stamp[1] <= size and os.access(path, os.R_OK)
            size -= stamp[1] if fits else 0
        else:
            fits = files > len(pending) and os.path.isdir(path) and not _is_tooling(path)
            pending += _list(path) if fits else ()
        yield path, fits


def _find_open_files() -> set[str]:
    """Return what this host's processes are writing, such as the job's standard output."""
    found = set()
    for process in _list("/proc"):
        for link in _list(f"{process}/fd") if os.path.basename(process).isdigit() else ():
            with contextlib.suppress(OSError):
                if os.lstat(link).st_mode & stat.S_IWUSR:
                    found.add(os.readlink(link))
    return found


def _is_private(folder: str) -> bool:
    """Whether others are unlikely to write in it, unlike in /tmp or in the home directory."""
    status = os.stat(folder)
    is_own = status.st_uid == os.geteuid() and not status.st_mode & stat.S_ISVTX
    holds_home = is_within(os.path.realpath(os.path.expanduser("~")), folder)
    return is_own and not holds_home and folder.count(os.sep) > 1


def _put_back(notes: list[Note]) -> None:
    for path, copy, _ in sorted(notes, reverse=True):  # what is in a folder, before the folder
        if os.path.isdir(path) and not os.path.islink(path):
            if not (copy and copy.is_dir()):
                with contextlib.suppress(OSError):  # it holds what the trial was not seen to make
                    os.rmdir(path)
        elif os.path.islink(path) or not copy or copy.is_symlink() or copy.is_dir():
            Path(path).unlink(missing_ok=True)
    for path, copy, _ in sorted(notes):
        if copy and copy.is_dir() and not copy.is_symlink():
            os.makedirs(path, exist_ok=True)
            shutil.copymode(copy, path)
        elif copy and (_stamp(path) or ())[1:] != (_stamp(str(copy)) or (0, 0))[1:]:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            shutil.copy2(copy, path, follow_symlinks=False)


class Workspace:
    """The files of the trials, as rank 0 prepares and inspects them."""

    def __init__(self, journal: Journal, named: Iterable[str], ignored: Iterable[str]) -> None:
        self._journal, self._ignored = journal, list(ignored)
        self._directory = journal.mirror + journal.origin.rstrip(os.sep)
        real = map(os.path.realpath, named)
        self._named = {it for it in real if not it.startswith(("/proc/", "/sys/"))}
        self._busy = _find_open_files()
        self._stamps: dict[str, _Stamp] = {}  # as the trial began
        # Of each file that is not put back, its size before the trials and its latest content.
        self._left: dict[str, tuple[int, bytes]] = {}

    def prepare(self) -> str:
        """Return the working directory for a trial."""
        journal, mirror = self._journal, self._journal.mirror
        for folder in (mirror, journal.folder):
            shutil.rmtree(folder, ignore_errors=True)
        os.makedirs(journal.folder)
        os.makedirs(self._directory)
        for parent in Path(journal.origin).parents:  # so that ../data leads where it did
            for path in _list(str(parent)):
                if not is_within(journal.origin, path):
                    os.symlink(path, mirror + path)
        for path, is_copied in _walk(journal.origin, journal.home):
            if is_copied and os.path.isdir(path):
                os.mkdir(mirror + path)
            elif is_copied:
                with contextlib.suppress(FileNotFoundError):  # another program has just removed it
                    shutil.copy2(path, mirror + path)
            else:
                os.symlink(path, mirror + path)
        self._stamps = self._take_stamps()
        return self._directory

    def _take_stamps(self) -> dict[str, _Stamp]:
        paths = set(self._named)
        for top in self._named:
            if os.path.isdir(top) and _is_private(top):
                paths.update(os.path.realpath(it) for it, _ in _walk(top, self._journal.home))
        for folder, _, names in os.walk(self._journal.mirror):
            for path in (os.path.join(folder, name) for name in names):
                if not os.path.islink(path):
                    paths.add(path)
                elif is_within(folder, self._directory):
                    paths.add(os.path.realpath(path))
        return {path: stamp for path in paths - self._busy if (stamp := _stamp(path))}

    def _find_touched(self) -> set[str]:
        touched = {path for path, stamp in self._stamps.items() if _stamp(path) != stamp}
        # An old file may be listed for the first time, in a folder that is too large to list whole.
        began = os.stat(self._journal.mirror).st_ctime_ns
        for path in self._take_stamps().keys() - self._stamps.keys():
            with contextlib.suppress(FileNotFoundError):
                if os.stat(path).st_ctime_ns >= began:
                    touched.add(path)
        return touched

    def _discount_earlier_trials(self, path: str, content: bytes) -> bytes:
        """Leave out what they have appended to a file that is not put back."""
        size, last = self._left.get(path) or (self._stamps.get(path, (0, 0))[1], b"")
        self._left[path] = size, content
        is_appended = len(content) > len(last) and content.startswith(last)
        return last[:size] + content[len(last) :] if is_appended else content

    def _is_ignored(self, label: str) -> bool:
        names = label, os.path.basename(label)
        return any(fnmatch.fnmatch(name, pattern) for name in names for pattern in self._ignored)

    def finish(self) -> Written:
        """Return what the trial has written, and put back what Python has changed elsewhere."""
        notes, written = list(self._journal.read()), Written()
        spared = [note.path for note in notes if note.is_ignored]
        notes = [note for note in notes if not any(is_within(note.path, it) for it in spared)]
        noted = {it.path for it in notes if _stamp(it.path) or (it.copy and it.copy.is_file())}
        try:
            for path in self._find_touched() | noted:
                is_copy = is_within(path, self._journal.mirror)
                label = os.path.relpath(path, self._directory) if is_copy else path
                if self._is_ignored(label) or any(is_within(path, it) for it in spared):
                    continue
                content = Path(path).read_bytes() if _stamp(path) else None
                if content is not None and not is_copy and path not in noted:
                    content = self._discount_earlier_trials(path, content)
                written[label] = content
        finally:
            _put_back(notes)
        return written
