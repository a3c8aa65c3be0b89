"""The directory of a job's checkpoints. One appears, and disappears, by a rename."""

import contextlib
import errno
import fcntl
import os
import re
import struct
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

from dpm._base.errors import UsageError
from dpm._checkpoint.manifests import OWN_FILE

_CHECKPOINT = re.compile(r"dpm-(\d{6,})(\.partial)?")
_RECEIPT = re.compile(r"written-\d+\.json")
_LOCK = "dpm.lock"


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _set_lock(descriptor: int, kind: int) -> None:
    """Shared file systems keep a record lock across nodes, where flock may stop at the node.

    This kind belongs to the open file, so it holds if the program opens and closes the file too.
    """
    fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", kind, os.SEEK_SET, 0, 0, 0))


def _lock(path: Path, undo: contextlib.ExitStack) -> bool:
    """Lock the file, or return False if another job removed it after this one had opened it."""
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise ValueError(f"checkpoint={str(path.parent)!r} cannot be written to: {error}") from None
    undo.callback(_quietly, os.close, descriptor)
    try:
        _set_lock(descriptor, fcntl.F_WRLCK)
        undo.callback(_quietly, _set_lock, descriptor, fcntl.F_UNLCK)  # a fork may share the file
        if not os.path.samestat(os.fstat(descriptor), path.stat()):
            return False
    except (BlockingIOError, PermissionError):
        raise UsageError(f"another job is keeping its checkpoints in {path.parent}") from None
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ESTALE):
            return False
        warnings.warn(
            f"dpm: the file system of {path.parent} has no locks ({error.strerror}). Keep other "
            "jobs out of that directory yourself: they would delete each other's checkpoints",
            RuntimeWarning,
            stacklevel=2,
        )
    undo.callback(_quietly, os.unlink, path)
    return True


def _quietly(act: Callable[..., object], *args: object) -> None:
    with contextlib.suppress(OSError):
        act(*args)


@contextlib.contextmanager
def claim(root: Path) -> Iterator[None]:
    """Make the directory, and keep other jobs out of it where the file system has locks."""
    try:
        root.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ValueError(f"checkpoint={str(root)!r} cannot be a directory: {error}") from None
    with contextlib.ExitStack() as undo:
        while not _lock(root.absolute() / _LOCK, undo):
            undo.close()
        yield


def _numbered(root: Path) -> list[tuple[int, Path]]:
    matches = ((_CHECKPOINT.fullmatch(path.name), path) for path in root.iterdir())
    return sorted(((int(match[1]), path) for match, path in matches if match), reverse=True)


def newest_first(root: Path) -> list[Path]:
    return [path for _, path in _numbered(root) if not path.suffix and path.is_dir()]


def discard(folder: Path) -> None:
    """Remove dpm's own files. The folder stays if it holds others, or is a link."""
    with contextlib.suppress(OSError):
        if folder.is_symlink():
            return
        if not folder.suffix:
            folder = folder.rename(folder.with_suffix(".partial"))
        for path in folder.iterdir():
            if OWN_FILE.fullmatch(path.name) or _RECEIPT.fullmatch(path.name):
                path.unlink()
        folder.rmdir()


def begin(root: Path) -> Path:
    known = _numbered(root)
    for _, path in known:
        if path.suffix:
            discard(path)
    draft = root / f"dpm-{known[0][0] + 1 if known else 1:06}.partial"
    draft.mkdir()
    return draft


def receipt(draft: Path, rank: int) -> Path:
    """Where a member says that it has written its files."""
    return draft / f"written-{rank}.json"


def commit(draft: Path, damaged: list[str]) -> Path:
    """Make the draft the newest checkpoint, and keep beside it only the last good one."""
    for path in draft.iterdir():
        if _RECEIPT.fullmatch(path.name):
            path.unlink()
    _sync(draft)
    folder = draft.rename(draft.with_suffix(""))
    _sync(folder.parent)
    sound = [path for path in newest_first(folder.parent) if path.name not in damaged]
    for path in newest_first(folder.parent):
        if path not in sound[:2]:
            discard(path)
    return folder
