"""Writing a checkpoint: each member its own files, and then rank 0 the manifest."""

import datetime
import pickle
from pathlib import Path
from typing import Any, NamedTuple

from dpm import _core
from dpm._base import checks, exact_pickles, mpi_library, payloads
from dpm._checkpoint import files, folder
from dpm._data import sharing
from dpm._data.history import Change
from dpm._data.move import Summaries
from dpm._data.parts import Part, member_file
from dpm._data.store import Loop, Store, walk
from dpm._fingerprint.calls import Call

Written = dict[str, files.Sums] | OSError  # by one member


class Draft(NamedTuple):
    """A checkpoint that has a folder, and needs no more of MPI."""

    path: Path
    contents: dict[str, Any]  # this member's files
    most_bytes: int  # in any member's
    manifest: files.Manifest  # on rank 0, all but the files' sums
    lineage: folder.Lineage


def _describe_loops(loops: dict[str, Loop]) -> dict[str, Any]:
    return {
        name: {"next_step": it.next_step, "finished": it.finished, "steps": it.steps}
        | {"inner": _describe_loops(it.inner)}
        for name, it in loops.items()
    }


def describe_data(store: Store, saved: list[dict[str, Any]]) -> files.Manifest:
    """Return the manifest's keys for the declared data, given what ``pack`` said on each rank."""
    described: files.Manifest = {"size": len(saved)}
    for kind in store.kinds:
        described |= kind.describe([own[kind.noun] for own in saved])
    return described


def _describe(store: Store, saved: list[dict[str, Any]], call: Call, now: float) -> files.Manifest:
    assert store.left_loop
    return {
        "created": datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
        "writer": store.checkpoint_lineage.writer,
        "fingerprint": call.digests(store.fresh_paths),
        "call": {},
        "code": {},
        "outputs": store.outputs.describe(),
        "loop": store.left_loop[0],
        "inner": store.left_loop[1:],
        "loops": _describe_loops(store.loops),
        "reached": dict(store.reached),
        "dropped": dict(store.dropped),
        "clock": now,
        "history": [Change(*change)._asdict() for change in store.history],
        **describe_data(store, saved),
    }


def pack(
    job: _core.Job, store: Store, summaries: Summaries, occasion: str
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return this member's files, uncopied, and what the manifest needs of them. Collective."""
    part = Part(job.rank, {}, {}, {}, {})
    saved = {kind.noun: kind.save(part, summaries[kind.noun]) for kind in store.kinds}
    contents: dict[str, Any] = {}
    if any(part.own.values()):
        contents[member_file(job.rank)] = checks.checked(
            job, occasion, lambda: exact_pickles.dumps(part.own, "an item of rows, or a tally,")
        )
    checks.agree(job, f"{occasion}()")
    contents |= part.arrays
    if job.rank == 0:
        phases = {path: loop.value for path, loop in walk(store.loops) if loop.value}
        values = part.values | {"phases": phases, "dtypes": payloads.dumps_by_value(part.dtypes)}
        if shared := summaries[sharing.KEY]:
            values[sharing.KEY] = shared
        contents["values.pickle"] = pickle.dumps(values, 5)
    return contents, saved


def begin(
    job: _core.Job, store: Store, summaries: Summaries, root: Path, call: Call
) -> Draft | OSError:
    """Return on every member the draft, or the error that prevented it. Collective."""
    comm = mpi_library.wrap(job.inner)
    contents, saved = pack(job, store, summaries, "checkpoint")
    own_bytes = sum(len(it) if isinstance(it, bytes) else it.nbytes for it in contents.values())
    most_bytes = int(job.agree("checkpoint(packed)", 0, own_bytes))
    path: Path | OSError = root
    if job.rank == 0:
        try:
            path = folder.begin(root, store.checkpoint_lineage)
        except OSError as error:
            path = error
    if isinstance(path := comm.bcast(path), OSError):
        return path
    everyones = comm.gather(saved)
    manifest = _describe(store, everyones, call, job.now()) if everyones else {}
    return Draft(path, contents, most_bytes, manifest, store.checkpoint_lineage)


def write_own(draft: Draft) -> Written:
    try:
        return {name: files.write(draft.path / name, it) for name, it in draft.contents.items()}
    except OSError as error:
        return error


def commit(draft: Draft, written: list[Written]) -> Path | OSError:
    """On rank 0, return the new checkpoint or the error that prevented it."""
    sums: dict[str, files.Sums] = {}
    try:
        for own in written:
            if isinstance(own, OSError):
                raise own
            sums |= own
        files.write_manifest(draft.path, draft.manifest | {"files": sums})
        return folder.commit(draft.path, draft.lineage)
    except OSError as error:
        folder.discard(draft.path)
        return error


def write_at_once(job: _core.Job, draft: Draft) -> Path | OSError:
    """Return on every member what ``commit`` does. Collective."""
    comm, own = mpi_library.wrap(job.inner), write_own(draft)
    checks.agree(job, "checkpoint(written)")  # unlike the gather, this sleeps while it waits
    written = comm.gather(own)
    outcome: Path | OSError = comm.bcast(commit(draft, written) if written else None)
    return outcome
