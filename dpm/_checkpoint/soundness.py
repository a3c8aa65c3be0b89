"""Whether a checkpoint is whole. One that a host cannot read may be, and is never passed over."""

import contextlib
import functools
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from dpm import _core
from dpm._base import checks, mpi_library
from dpm._base.errors import UsageError
from dpm._checkpoint import files, manifests
from dpm._checkpoint.folder import newest_first

_T = TypeVar("_T")
_PAUSES = 0.2, 1.0  # in seconds, before a file is tried again


def _attempt(read: Callable[[], _T]) -> _T | Exception:
    try:
        return read()
    except (files.Damaged, files.Unreadable) as problem:
        return problem


def refuse_unreadable(folder: Path, host: str, problem: object) -> UsageError:
    return UsageError(
        f"{host} cannot read the checkpoint {folder}, which may well be sound: {problem}. Nothing "
        "has been changed. See that every host can read that folder, and run the job again"
    )


def require_all_listed(job: _core.Job, root: Path, listed: list[Path]) -> None:
    """Refuse if a member sees a later checkpoint than those that rank 0 has listed. Collective."""
    own = []
    with contextlib.suppress(OSError):  # it will fail to read what is listed
        own = newest_first(root)
    newest = own[0].name if own and own[0] not in listed else ""
    comm = mpi_library.wrap(job.inner)
    if (newest := comm.allreduce(newest, max)) > (listed[0].name if listed else ""):
        host = comm.bcast(socket.gethostname())
        raise refuse_unreadable(root / newest, host, "only other hosts see it")


def _judge(job: _core.Job, folder: Path, read: Callable[[], object]) -> str | None:
    """A file is damaged only if every member finds it so. Collective."""
    for pause in (*_PAUSES, None):
        outcome = checks.checked(job, "resume", lambda: _attempt(read))
        checks.agree(job, "resume()")
        own = outcome if isinstance(outcome, Exception) else None
        found = mpi_library.wrap(job.inner).allgather((socket.gethostname(), own))
        if all(isinstance(problem, files.Damaged) for _, problem in found):
            return str(found[0][1])
        if not (failing := [it for it in found if it[1]]):
            break
        if pause is None:
            host, problem = min(failing, key=lambda it: isinstance(it[1], files.Damaged))
            raise refuse_unreadable(folder, host, problem)
        time.sleep(pause)
    return None


def _read_manifest(job: _core.Job, folder: Path) -> files.Manifest | str:
    read = functools.partial(files.read_manifest, folder)
    own = checks.checked(job, "resume", lambda: _attempt(read))
    checks.agree(job, "resume()")
    has_failed = mpi_library.wrap(job.inner).allreduce(isinstance(own, Exception), max)
    if not has_failed and not isinstance(own, Exception):
        return own
    return _judge(job, folder, read) or _read_manifest(job, folder)


def check(job: _core.Job, folder: Path) -> files.Manifest | str:
    """Return the manifest, or what is damaged. The members share the work. Collective."""
    if isinstance(manifest := _read_manifest(job, folder), str):
        return manifest

    shapes = manifests.shapes(manifest)

    def verifying(name: str) -> Callable[[], None]:
        return lambda: files.verify(folder / name, manifest["files"][name], shapes.get(name))

    def find_suspects() -> list[str]:
        share = list(manifest["files"])[job.rank :: job.size]
        return [name for name in share if _attempt(verifying(name))]

    own = checks.checked(job, "resume", find_suspects)
    checks.agree(job, "resume()")
    for name in mpi_library.wrap(job.inner).allreduce(own):
        if damage := _judge(job, folder, verifying(name)):
            return damage
    return manifest
