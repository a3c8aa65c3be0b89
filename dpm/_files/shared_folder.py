"""A temporary folder that all members see."""

import contextlib
import fcntl
import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from dpm import _core
from dpm._base import checks, mpi_library
from dpm._base.errors import UsageError, refusal
from dpm._files.audit import OWN_FOLDER

_abandoned: set[str] = set()  # after an error, while other members may still be using them


def remove_abandoned() -> None:
    """All members have left the code that failed."""
    while _abandoned:
        shutil.rmtree(_abandoned.pop(), ignore_errors=True)


def _lock(folder: str, held: contextlib.ExitStack) -> None:
    held.callback(os.close, descriptor := os.open(folder, os.O_DIRECTORY))
    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _remove_orphans(start: str) -> None:
    """A job that was killed has left them. The lock speaks for another namespace of pids."""
    for folder in glob.glob(glob.escape(start) + "*"):
        if not os.path.exists(f"/proc/{folder.removeprefix(start).partition('-')[0]}"):
            with contextlib.suppress(OSError), contextlib.ExitStack() as held:
                _lock(folder, held)
                shutil.rmtree(folder)


def _make(parent: str, held: contextlib.ExitStack) -> str:
    """Return an empty text if it cannot be made."""
    start, folder = f"{OWN_FOLDER}{os.uname().nodename}@", ""
    with contextlib.suppress(OSError):
        _remove_orphans(os.path.join(parent, start))
        folder = tempfile.mkdtemp(prefix=f"{start}{os.getpid()}-", dir=parent)
        _lock(folder, held)  # which some file systems cannot
    return folder


@contextlib.contextmanager
def make(job: _core.Job, what: str) -> Iterator[Path]:
    """Give an empty one, in the temporary directory or else the working one. Collective."""
    parents = [tempfile.gettempdir(), _core.working_directory()] if job.rank == 0 else ["", ""]
    with contextlib.ExitStack() as held:
        for parent in parents:
            checks.agree(job, "keep_files(folder)")
            folder = mpi_library.wrap(job.inner).bcast(parent and _make(parent, held))
            _abandoned.update([folder] if folder else [])
            if not job.agree("keep_files(shared)", 0, not os.access(folder, os.W_OK)):
                break
            remove_abandoned()
        else:
            tried = " nor ".join(mpi_library.wrap(job.inner).bcast(parents))
            raise refusal(
                UsageError(
                    f"{what} needs a folder that all members share and can write to, and neither "
                    f"{tried} is one. Set TMPDIR to a folder on a shared file system"
                )
            )
        yield Path(folder)
        checks.agree(job, "keep_files(done)")
        _abandoned.discard(folder)
        if job.rank == 0:
            shutil.rmtree(folder, ignore_errors=True)
