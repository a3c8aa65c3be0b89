"""A folder in which every process of a trial notes the files that Python is about to change.

An audit hook makes the notes. Each is named by a digest of the file's path, and the first process
to make it puts a copy of the file in it. A process changes the file only once the note exists.
"""

import contextlib
import functools
import hashlib
import os
import shutil
import sys
import threading
import traceback
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# For each event, the places among its arguments of a path that changes and of its dir_fd.
_CHANGES: dict[str, list[tuple[int, int | None]]] = {
    "open": [(0, None)],
    "os.truncate": [(0, None)],
    "os.mkdir": [(0, 2)],
    "os.remove": [(0, 1)],
    "os.rmdir": [(0, 1)],
    "os.rename": [(0, 2), (1, 3)],
    "os.link": [(1, 3)],
    "os.symlink": [(1, 2)],
}
_TEMPORARY = "tempfile.mkstemp", "tempfile.mkdtemp"


class Note(NamedTuple):
    path: str
    copy: Path | None  # None if there was no such file
    is_ignored: bool  # a log or a temporary file, which is neither compared nor put back


def is_within(path: str, folder: str) -> bool:
    return (path + os.sep).startswith(folder.rstrip(os.sep) + os.sep)


def is_cache(folder_name: str) -> bool:
    is_hidden = folder_name.startswith(".") and folder_name != os.pardir
    return is_hidden or folder_name in ("__pycache__", "site-packages")


class Journal(NamedTuple):
    home: str  # check_elastic's temporary folder, whose own files need no putting back
    origin: str  # the caller's working directory

    @property
    def folder(self) -> Path:
        return Path(self.home, "journal")

    def is_output(self, path: str) -> bool:
        """Libraries keep their caches in hidden folders, and a device holds nothing."""
        if path.startswith(("/dev/", "/proc/", "/sys/")) and not path.startswith("/dev/shm/"):
            return False
        folders = Path(os.path.relpath(path, self.origin)).parts[:-1]
        return not is_within(path, self.home) and not any(map(is_cache, folders))

    def note(self, path: str, is_ignored: bool = False) -> None:
        note = self.folder / hashlib.sha256(os.fsencode(f"{is_ignored}{path}")).hexdigest()
        if note.exists():
            return
        draft = Path(self.home, uuid.uuid4().hex)  # the caller may hold the lock of tempfile
        draft.mkdir()
        (draft / ("ignored" if is_ignored else "path")).write_bytes(os.fsencode(path))
        with contextlib.suppress(FileNotFoundError):
            if is_ignored:
                pass
            elif os.path.isdir(path) and not os.path.islink(path):
                (draft / "copy").mkdir()
                shutil.copystat(path, draft / "copy")
            else:
                shutil.copy2(path, draft / "copy", follow_symlinks=False)
        with contextlib.suppress(OSError):  # another process came first
            draft.rename(note)

    def read(self) -> Iterator[Note]:
        for note in self.folder.iterdir():
            is_ignored, copy = (note / "ignored").exists(), note / "copy"
            path = os.fsdecode((note / ("ignored" if is_ignored else "path")).read_bytes())
            yield Note(path, copy if os.path.lexists(copy) else None, is_ignored)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        _install_hook()
        _recording.append(self)
        try:
            yield
        finally:
            _recording.pop()

    def hear(self, event: str, args: tuple[Any, ...]) -> None:
        callers = _find_callers()
        if event in _TEMPORARY:
            return self.note(os.path.realpath(os.fsdecode(args[0])), is_ignored=True)
        for at, fd_at in _CHANGES[event]:
            if isinstance(args[at], int) or callers & {"tempfile", "importlib"}:
                continue
            path = os.fsdecode(args[at])
            if fd_at is not None and args[fd_at] not in (None, -1):
                path = os.path.join(f"/proc/self/fd/{args[fd_at]}", path)
            folder, name = os.path.split(path.rstrip(os.sep))
            path = os.path.join(os.path.realpath(folder), name)
            if event in ("open", "os.truncate"):  # which follow a link
                path = os.path.realpath(path)
            if "logging" in callers:
                self.note(path, is_ignored=True)
            elif self.is_output(path):
                self._note_change(event, path, args)

    def _note_change(self, event: str, path: str, args: tuple[Any, ...]) -> None:
        is_file = os.path.isfile(path) or os.path.islink(path)
        if is_file or not os.path.exists(path) or (event == "os.rmdir" and os.path.isdir(path)):
            self.note(path)
        if event == "os.rename" and os.path.isdir(source := os.fsdecode(args[0])):
            self.note(path)
            for inner in Path(source).rglob("*"):  # each leaves one folder, and comes to the other
                self.note(os.path.join(path, inner.relative_to(source)))


_recording: list[Journal] = []
_thread = threading.local()


def _find_callers() -> set[str]:
    """Return the packages of the innermost frames, as far as those are of the standard library."""
    found: set[str] = set()
    caller = sys._getframe(2).f_back  # that of _hear
    for frame, _ in traceback.walk_stack(caller) if caller else ():
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in sys.stdlib_module_names:
            break
        found.add(package)
    return found


def _hear(event: str, args: tuple[Any, ...]) -> None:
    if not _recording or not (event in _CHANGES or event in _TEMPORARY):
        return
    if getattr(_thread, "is_noting", False) or (event == "open" and not args[2] & _WRITING):
        return
    _thread.is_noting = True
    try:
        _recording[-1].hear(event, args)
    finally:
        _thread.is_noting = False


@functools.cache
def _install_hook() -> None:
    sys.addaudithook(_hear)
