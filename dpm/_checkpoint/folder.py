"""The directory of a job's checkpoints. One appears, and disappears, by a rename.

The lock turns a second job away as it starts, but many file systems keep locks within a node or
have none. So safety rests on something else: every draft and checkpoint names the run that wrote
it, and a run that finds one which is not of its lineage writes and deletes no more.
"""

import contextlib
import errno
import fcntl
import json
import os
import re
import secrets
import stat
import struct
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from dpm._base.errors import UsageError
from dpm._base.stderr import say
from dpm._checkpoint.files import MANIFEST
from dpm._checkpoint.manifests import OWN_FILE

_CHECKPOINT = re.compile(r"dpm-(\d{6,})(\.partial)?")
_DRAFT_FILE = re.compile(r"written-\d+\.json|writer-(?P<writer>[0-9a-f]+)")
_LOCK = "dpm.lock"
_LOCK_SECONDS = 0.2  # between two tries


class Lineage(NamedTuple):
    """What a run may replace: what it writes, and what was there when it began.

    It is fixed before the first step, so it holds across resizes, rollbacks and handovers.
    """

    writer: str
    inherited: dict[str, str | None]  # by name, the writer of each draft and checkpoint
    damaged: list[str]  # those of them that the run has passed over

    def includes(self, path: Path, writer: str | None) -> bool:
        # A passing error may have hidden who wrote a checkpoint. A draft's may be yet to say.
        known = [writer] if path.suffix else [writer, None]
        return writer == self.writer or any(
            (path.name, it) in self.inherited.items() for it in known
        )


class InUse(OSError):
    """Another job has written in the directory since this run began."""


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
    undo.callback(_quietly, _unlink_if_same, path, descriptor)
    return True


def _unlink_if_same(path: Path, descriptor: int) -> None:
    """If the directory has been made again, the file there is someone else's lock."""
    if os.path.samestat(os.fstat(descriptor), path.stat()):
        path.unlink()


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


@contextlib.contextmanager
def claim_within(root: Path, seconds: float) -> Iterator[None]:
    """Wait that long for the lock. NFS keeps the lock of a lost host for about 90 s."""
    deadline, has_said = time.monotonic() + seconds, False
    with contextlib.ExitStack() as held:
        while True:
            try:
                held.enter_context(claim(root))
                break
            except UsageError:
                if time.monotonic() >= deadline:
                    raise
            if not has_said:
                say(f"waiting up to {seconds:g} s for the file system to free {root / _LOCK}")
            has_said = True
            time.sleep(_LOCK_SECONDS)
        yield


def replace_lost_lock(root: Path, held: contextlib.ExitStack) -> None:
    """If the lock's file has been removed, lock a new one for as long as ``held`` is open."""
    if os.path.isdir(root) and not os.path.lexists(root / _LOCK):
        held.close()
        with contextlib.suppress(UsageError, ValueError):  # ``begin`` finds any real obstacle
            held.enter_context(claim(root))


def _numbered(root: Path) -> list[tuple[int, Path]]:
    matches = ((_CHECKPOINT.fullmatch(path.name), path) for path in root.iterdir())
    return sorted(((int(match[1]), path) for match, path in matches if match), reverse=True)


def _is_folder(path: Path) -> bool:
    """``is_dir`` may take an I/O error for a no."""
    with contextlib.suppress(FileNotFoundError):
        return stat.S_ISDIR(path.stat().st_mode)
    return False


def newest_first(root: Path) -> list[Path]:
    return [path for _, path in _numbered(root) if not path.suffix and _is_folder(path)]


def _read_writer(folder: Path) -> str | None:
    """Return "" for a checkpoint that names none, and None if there is no telling."""
    try:
        if folder.suffix:
            matches = (_DRAFT_FILE.fullmatch(name) for name in os.listdir(folder))
            return next((match["writer"] for match in matches if match and match["writer"]), None)
        return str(json.loads((folder / MANIFEST).read_bytes()).get("writer", ""))
    except (OSError, ValueError, AttributeError, RecursionError):
        return None


def _read_writers(root: Path) -> dict[Path, str | None]:
    """Newest first."""
    return {path: _read_writer(path) for _, path in _numbered(root)}


def start_lineage(root: Path) -> Lineage:
    inherited = {path.name: writer for path, writer in _read_writers(root).items()}
    return Lineage(secrets.token_hex(16), inherited, [])


def _in_use(path: Path) -> InUse:
    return InUse(
        f"another job is keeping its checkpoints in {path.parent}: it has written {path.name} "
        "since this run began"
    )


def _require_no_rival(root: Path, lineage: Lineage) -> dict[Path, str | None]:
    """Return what ``_read_writers`` does, or raise InUse."""
    writers = _read_writers(root)
    for path, writer in writers.items():
        if writer is not None and not lineage.includes(path, writer):
            raise _in_use(path)
    return writers


def discard(folder: Path) -> None:
    """Remove dpm's own files. The folder stays if it holds others, or is a link."""
    with contextlib.suppress(OSError):
        if folder.is_symlink():
            return
        if not folder.suffix:
            folder = folder.rename(folder.with_suffix(".partial"))
        for path in folder.iterdir():
            if OWN_FILE.fullmatch(path.name) or _DRAFT_FILE.fullmatch(path.name):
                path.unlink()
        folder.rmdir()


def begin(root: Path, lineage: Lineage) -> Path:
    """Make a draft, and remove earlier ones. Raises InUse before it changes anything."""
    if not root.is_dir():
        root.mkdir(parents=True, exist_ok=True)
        say(f"{root} was removed during the run, with its checkpoints, and has been made again")
    present = _require_no_rival(root, lineage)
    matches = map(_CHECKPOINT.fullmatch, [*lineage.inherited, *(path.name for path in present)])
    number = max((int(match[1]) for match in matches if match), default=0) + 1
    draft = root / f"dpm-{number:06}.partial"
    try:
        draft.mkdir()  # of two jobs that come here together, only one can
    except FileExistsError:
        raise _in_use(draft) from None
    (draft / f"writer-{lineage.writer}").touch()
    for path in present:
        if path.suffix:
            discard(path)
    return draft


def receipt(draft: Path, rank: int) -> Path:
    """Where a member says that it has written its files."""
    return draft / f"written-{rank}.json"


def commit(draft: Path, lineage: Lineage) -> Path:
    """Make the draft the newest checkpoint, and keep beside it only the last good one."""
    older = [
        path
        for path, writer in _require_no_rival(draft.parent, lineage).items()
        if not path.suffix and path.is_dir() and lineage.includes(path, writer)
    ]
    _sync(draft)
    folder = draft.rename(draft.with_suffix(""))
    _sync(folder.parent)
    for path in folder.iterdir():  # only now, since a draft must name its writer to the last
        if _DRAFT_FILE.fullmatch(path.name):
            _quietly(path.unlink)
    last_good = next((path for path in older if path.name not in lineage.damaged), None)
    for path in older:
        if path != last_good:
            discard(path)
    return folder
