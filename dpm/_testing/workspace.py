"""Finding the files that a trial has written, and putting them back for the next.

The journal has what Python has changed. A C library's writing shows only by the files' times, in
the working directory and at the absolute paths that the function names. It is compared but never
undone, since it may be another program's.
"""

import collections
import contextlib
import fnmatch
import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from dpm._base import private_folder
from dpm._testing.file_contents import Written
from dpm._testing.journal import Journal, Note, is_cache, is_within

_MOST_PATHS = 10_000  # of one folder, after which no further folder within it is listed
_SCHEDULERS_OUTPUT = "slurm-*.out"  # whose writer is hidden from the user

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


def _walk(top: str, home: str) -> Iterator[str]:
    """Give the shallowest first. A folder that all may write in, such as /tmp, is not listed."""
    pending, count = collections.deque([top]), 0
    while pending and count < _MOST_PATHS:
        folder = pending.popleft()
        try:
            paths = [] if os.stat(folder).st_mode & stat.S_ISVTX else _list(folder)
        except OSError:
            continue
        count += len(paths)
        yield from paths
        inner = (it for it in paths if os.path.isdir(it) and it != home)
        pending += (it for it in inner if not _is_tooling(it))


def _find_open_files() -> set[str]:
    """Return what this host's processes are writing, such as the job's standard output."""
    found = set()
    for process in _list("/proc"):
        for link in _list(f"{process}/fd") if os.path.basename(process).isdigit() else ():
            with contextlib.suppress(OSError):
                if os.lstat(link).st_mode & stat.S_IWUSR:
                    found.add(os.readlink(link))
    return found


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
        self._journal, self._ignored = journal, [*ignored, _SCHEDULERS_OUTPUT]
        users_home = os.path.realpath(os.path.expanduser("~"))
        self._watched = {journal.origin} | {
            path
            for path in map(os.path.realpath, named)
            if not is_within(users_home, path) and journal.is_output(path)
        }
        self._busy = _find_open_files()
        self._stamps: dict[str, _Stamp] = {}  # as the trial began
        # Of each file that is not put back, its size before the trials and its latest content.
        self._left: dict[str, tuple[int, bytes]] = {}

    def _take_stamps(self) -> dict[str, _Stamp]:
        inner = (it for top in self._watched for it in _walk(top, self._journal.home))
        paths = {*self._watched, *map(os.path.realpath, inner)} - self._busy
        return {path: stamp for path in paths if (stamp := _stamp(path))}

    def prepare(self) -> None:
        shutil.rmtree(self._journal.folder, ignore_errors=True)
        self._journal.folder.mkdir()
        self._stamps = self._take_stamps()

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
        """Return what the trial has written, and put back what Python has changed."""
        notes, written = list(self._journal.read()), Written()
        spared = [note.path for note in notes if note.is_ignored]
        if not is_within(self._journal.origin, own := os.path.realpath(private_folder.locate())):
            spared.append(own)  # unless that would hide all the function's files
        notes = [note for note in notes if not any(is_within(note.path, it) for it in spared)]
        noted = {it.path for it in notes if _stamp(it.path) or (it.copy and it.copy.is_file())}
        stamps = self._take_stamps() | self._stamps
        touched = {path for path in stamps if _stamp(path) != self._stamps.get(path)}
        try:
            for path in touched | noted:
                label = path.removeprefix(self._journal.origin + os.sep)
                if self._is_ignored(label) or any(is_within(path, it) for it in spared):
                    continue
                content = Path(path).read_bytes() if _stamp(path) else None
                if content is not None and path not in noted:
                    content = self._discount_earlier_trials(path, content)
                written[label] = content
        finally:
            _put_back(notes)
        return written
