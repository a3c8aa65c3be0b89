"""The directory of a job's checkpoints. One appears, and disappears, by a rename."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
from collections.abc import Iterator
from pathlib import Path

from .._errors import UsageError

_CHECKPOINT = re.compile(r"dpm-(\d{6,})(\.partial)?")
_OWN_FILE = re.compile(
    r"manifest\.json|values\.pickle|member-\d+\.pickle|(array|rows)\d+-(\d+|low|high)\.npy"
)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def claim(root: Path) -> Iterator[None]:
    """Make the directory, and keep other jobs out of it where the file system has locks."""
    try:
        root.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(root, os.O_RDONLY)
    except OSError as error:
        raise ValueError(f"checkpoint={str(root)!r} cannot be a directory: {error}") from None
    try:
        if not os.access(root, os.W_OK):
            raise ValueError(f"checkpoint={str(root)!r} cannot be written to")
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"another job is keeping its checkpoints in {root}") from None
        except OSError:
            pass
        yield
    finally:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child may share the descriptor
        os.close(descriptor)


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
            if _OWN_FILE.fullmatch(path.name):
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


def commit(draft: Path, damaged: list[str]) -> Path:
    """Make the draft the newest checkpoint, and keep beside it only the last good one."""
    _sync(draft)
    folder = draft.rename(draft.with_suffix(""))
    _sync(folder.parent)
    sound = [path for path in newest_first(folder.parent) if path.name not in damaged]
    for path in newest_first(folder.parent):
        if path not in sound[:2]:
            discard(path)
    return folder
