"""Whether a checkpoint is whole. One that a host cannot read may be, and is never passed over."""

import contextlib
import socket
import time
from pathlib import Path

from dpm import _core
from dpm._base import checks, mpi_library
from dpm._base.errors import UsageError
from dpm._checkpoint import files, manifests
from dpm._checkpoint.folder import newest_first

_PAUSES = 0.2, 1.0  # in seconds, before a file is tried again


def _examine(folder: Path, name: str, manifest: files.Manifest | None) -> Exception | None:
    try:
        if manifest is None:
            files.read_manifest(folder)
        else:
            files.verify(
                folder / name, manifest["files"][name], manifests.shapes(manifest).get(name)
            )
    except (files.Damaged, files.Unreadable) as problem:
        return problem
    return None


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


def _judge(job: _core.Job, folder: Path, name: str, manifest: files.Manifest | None) -> str | None:
    """A file is damaged only if every member finds it so. Collective."""
    for pause in (*_PAUSES, None):
        own = checks.checked(job, "resume", lambda: _examine(folder, name, manifest))
        checks.agree(job, "resume()")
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
    def read() -> files.Manifest | None:
        try:
            return files.read_manifest(folder)
        except (files.Damaged, files.Unreadable):
            return None

    manifest = checks.checked(job, "resume", read)
    checks.agree(job, "resume()")
    if not mpi_library.wrap(job.inner).allreduce(manifest is None, max) and manifest:
        return manifest
    return _judge(job, folder, files.MANIFEST, None) or _read_manifest(job, folder)


def check(job: _core.Job, folder: Path) -> files.Manifest | str:
    """Return the manifest, or what is damaged. The members share the work. Collective."""
    if isinstance(manifest := _read_manifest(job, folder), str):
        return manifest

    def find_suspects() -> list[str]:
        shapes, suspects = manifests.shapes(manifest), []
        for name, sums in list(manifest["files"].items())[job.rank :: job.size]:
            try:
                files.verify(folder / name, sums, shapes.get(name))
            except (files.Damaged, files.Unreadable):
                suspects.append(name)
        return suspects

    own = checks.checked(job, "resume", find_suspects)
    checks.agree(job, "resume()")
    for name in mpi_library.wrap(job.inner).allreduce(own):
        if damage := _judge(job, folder, name, manifest):
            return damage
    return manifest
