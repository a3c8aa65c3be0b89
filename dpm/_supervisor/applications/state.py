"""The folder in which dpm keeps a job's copies and notes, from one ``dpm run`` to the next."""

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from dpm._supervisor import registry

PREFIX = ".dpm."

Signature = list[int]  # a file's size and the time of its last change, as JSON gives them back


@contextlib.contextmanager
def _locking(path: Path, refusal: str) -> Iterator[None]:
    with open(path, "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(refusal) from None
        except OSError:  # a parallel file system may have no locks
            pass
        yield


@contextlib.contextmanager
def locked_folder(restart_files: Sequence[str]) -> Iterator[Path]:
    pattern = os.path.relpath(restart_files[0])
    folder = Path(f"{PREFIX}{registry.name_from(pattern)}-{digest(pattern)[:6]}").absolute()
    folder.mkdir(0o700, exist_ok=True)
    with _locking(folder / "lock", f"another `dpm run` is using the restart file {pattern}"):
        yield folder


@contextlib.contextmanager
def claimed_stop_file(path: str) -> Iterator[None]:
    """A program that stopped for another job's file would seem to have finished."""
    lock = Path(path).with_name(f".{Path(path).name}.dpm-lock").absolute()
    lock.parent.mkdir(parents=True, exist_ok=True)
    refusal = (
        f"another `dpm run` is using the stop file {path}, so each would stop the other. Give "
        "each job a stop file or a folder of its own"
    )
    with _locking(lock, refusal):
        try:
            yield
        finally:
            lock.unlink(missing_ok=True)


def digest(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:24]


def signature(path: str) -> Signature | None:
    """It opens the file, because only then does NFS ask its server."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return None
    try:
        details = os.fstat(descriptor)
        return [details.st_size, details.st_mtime_ns]
    finally:
        os.close(descriptor)


def copy(source: str | Path, destination: Path) -> None:
    """The copy appears whole or not at all, and has the same signature."""
    draft = destination.with_name(f".{destination.name[:200]}.dpm-draft")
    try:
        shutil.copy2(source, draft)
        draft.replace(destination)
    finally:
        draft.unlink(missing_ok=True)


def load(path: Path) -> dict[str, Any]:
    with contextlib.suppress(FileNotFoundError, ValueError):
        return dict(json.loads(path.read_text()))
    return {}


def store(path: Path, facts: dict[str, Any]) -> None:
    (draft := path.with_suffix(".draft")).write_text(json.dumps(facts))
    draft.replace(path)
