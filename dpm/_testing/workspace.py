"""Giving each trial the same files to start from, and finding those that it has written.

A trial works in a copy of the working directory, where even a C library's writing shows and does no
harm. Elsewhere, files are put back from the journal. That has what Python has changed, and what the
function names by an absolute path, since a C library may write there.
"""

import collections
import contextlib
import fnmatch
import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from dpm._base.errors import UsageError
from dpm._testing.file_contents import Written
from dpm._testing.journal import Journal, Note, is_within

_MOST_FILES, _MOST_BYTES = 1000, 256 << 20  # that are copied of one folder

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
    name = os.path.basename(path)
    is_environment = any(os.path.exists(f"{path}/{it}") for it in ("pyvenv.cfg", "conda-meta"))
    return name == "__pycache__" or (name.startswith(".") and os.path.isdir(path)) or is_environment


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
    """Whether others are unlikely to write in it, unlike in /tmp, in /run or in the home directory."""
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
    """The files of one trial, as rank 0 prepares and inspects them."""

    def __init__(self, journal: Journal, named: Iterable[str], ignored: Iterable[str]) -> None:
        self._journal, self._ignored, self._real = journal, list(ignored), os.getcwd()
        self.directory = journal.mirror + self._real.rstrip(os.sep)
        self._stamps: dict[str, _Stamp | None] = {}  # of the files that were copied
        self._linked: dict[str, _Stamp | None] = {}  # of those that were too many or too large
        self._watched: dict[str, set[str]] = {}  # the named folders, with what they held
        self._unlisted: set[str] = set()  # the folders in those whose contents are unknown
        self._busy: set[str] = set()
        for folder in (journal.mirror, journal.folder):
            shutil.rmtree(folder, ignore_errors=True)
            os.makedirs(folder)
        self._make_mirror()
        for path in sorted({os.path.realpath(path) for path in named}):
            self._watch(path)

    def _make_mirror(self) -> None:
        mirror = self._journal.mirror
        os.makedirs(self.directory, exist_ok=True)
        for parent in Path(self._real).parents:  # so that ../data leads where it did
            for path in _list(str(parent)):
                if not is_within(self._real, path):
                    os.symlink(path, mirror + path)
        for path, is_copied in _walk(self._real, self._journal.home):
            if is_copied and os.path.isdir(path):
                os.mkdir(mirror + path)
            elif is_copied:
                with contextlib.suppress(FileNotFoundError):  # another program has just removed it
                    self._stamps[mirror + path] = _stamp(shutil.copy2(path, mirror + path))
            else:
                os.symlink(path, mirror + path)
                if stamp := _stamp(path):
                    self._linked[os.path.realpath(path)] = stamp

    def _watch(self, path: str) -> None:
        if path.startswith(("/proc/", "/sys/")) or is_within(path, self._journal.home):
            return
        self._busy = self._busy or _find_open_files()
        found = [(path, (stamp := _stamp(path)) is not None and stamp[1] <= _MOST_BYTES)]
        if os.path.isdir(path) and _is_private(path):
            found = list(_walk(path, self._journal.home))
            self._watched[path] = {path, *(inner for inner, _ in found)}
            self._unlisted |= {inner for inner, fits in found if not fits and os.path.isdir(inner)}
        elif not os.path.lexists(path):
            self._watched[path] = set()
        for file, is_copied in found:
            if stamp := _stamp(file := os.path.realpath(file)):
                if is_copied and file not in self._busy and os.access(file, os.R_OK | os.W_OK):
                    self._journal.note(file)
                    self._stamps[file] = stamp
                else:
                    self._linked[file] = stamp

    def _find_new(self) -> Iterator[str]:
        """Give what has appeared at or in the named paths."""
        for top, known in self._watched.items():
            found = [top] if os.path.lexists(top) else []
            found += [path for path, _ in _walk(top, self._journal.home)]
            # A folder that was too much to list before may be listed now.
            new = (it for it in found if it not in known and not _is_tooling(it))
            yield from (it for it in new if not any(is_within(it, of) for of in self._unlisted))

    def _is_ignored(self, label: str) -> bool:
        names = label, os.path.basename(label)
        return any(fnmatch.fnmatch(name, pattern) for name in names for pattern in self._ignored)

    def finish(self) -> Written:
        """Return what the trial has written, and put back what it has changed elsewhere."""
        journal = self._journal
        notes = {note.path: note for note in journal.read() if not note.is_ignored}
        spared = [note.path for note in journal.read() if note.is_ignored]
        for path in self._find_new():
            # A new link may lead to old files, which are not the trial's to remove.
            if os.path.realpath(os.path.dirname(path)) == os.path.dirname(path):
                notes.setdefault(path, Note(path, None, False))
        touched = {path for path, stamp in self._stamps.items() if _stamp(path) != stamp}
        changed = [
            note
            for path, note in notes.items()
            if not any(is_within(path, it) for it in spared)
            and (path in touched or path not in self._stamps)
        ]
        for folder, _, names in os.walk(self.directory):
            paths = (os.path.join(folder, name) for name in names)
            touched |= {it for it in paths if it not in self._stamps and not os.path.islink(it)}
        touched |= {it.path for it in changed if _stamp(it.path) or (it.copy and it.copy.is_file())}
        written: Written = {}
        try:
            for path in touched:
                label = path.removeprefix(self.directory + os.sep)
                if not self._is_ignored(label) and not any(is_within(path, it) for it in spared):
                    written[label] = Path(path).read_bytes() if _stamp(path) else None
        finally:
            _put_back(changed)
        self._refuse_unseen_changes({*notes, *spared})
        return written

    def _refuse_unseen_changes(self, noted: set[str]) -> None:
        for path, stamp in self._linked.items():
            if _stamp(path) == stamp or path in noted or self._is_ignored(path):
                continue
            if path not in self._busy and path not in _find_open_files():
                raise UsageError(
                    f"{path} has changed during a trial, and check_elastic had no copy of it: it "
                    f"copies {_MOST_FILES} files and {_MOST_BYTES >> 20} MiB of a folder. Run the "
                    "check in a smaller folder, or name the file in ignore_files"
                )
