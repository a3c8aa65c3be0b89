"""Writing a checkpoint: each member its own files, and then rank 0 the manifest."""

import datetime
import pickle
from pathlib import Path
from typing import Any

from dpm import _core
from dpm._base import checks, exact_pickles, mpi_library, payloads
from dpm._checkpoint import files, folder
from dpm._checkpoint.identity import Call
from dpm._data.history import Change
from dpm._data.move import Summaries
from dpm._data.parts import Part, member_file
from dpm._data.store import Loop, Store, walk

# What one member has written: each file's sums, and by noun what each kind's save() returned.
_Written = tuple[dict[str, files.Sums], dict[str, Any]]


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


def _describe(store: Store, written: list[_Written], call: Call, now: float) -> files.Manifest:
    assert store.left_loop
    return {
        "created": datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
        "call": call.identity,
        "code": call.code,
        "loop": store.left_loop[0],
        "inner": store.left_loop[1:],
        "loops": _describe_loops(store.loops),
        "reached": store.reached,
        "dropped": store.dropped,
        "clock": now,
        "history": [Change(*change)._asdict() for change in store.history],
        **describe_data(store, [saved for _, saved in written]),
        "files": {name: sums for own, _ in written for name, sums in own.items()},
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
        contents["values.pickle"] = pickle.dumps(values, 5)
    return contents, saved


def save(
    job: _core.Job, store: Store, summaries: Summaries, root: Path, call: Call
) -> Path | OSError:
    """Return the new checkpoint, or on every member the error that prevented it. Collective."""
    comm, is_first = mpi_library.wrap(job.inner), job.rank == 0
    contents, saved = pack(job, store, summaries, "checkpoint")

    def attempt(act: Any) -> Any:
        try:
            return act()
        except OSError as error:
            return error

    def write() -> _Written:
        return {name: files.write(draft / name, it) for name, it in contents.items()}, saved

    def finish(written: list[Any]) -> Path:
        try:
            for result in written:
                if isinstance(result, OSError):
                    raise result
            files.write_manifest(draft, _describe(store, written, call, job.now()))
            return folder.commit(draft, store.damaged_checkpoints)
        except OSError:
            folder.discard(draft)
            raise

    draft = comm.bcast(attempt(lambda: folder.begin(root)) if is_first else None)
    if isinstance(draft, OSError):
        return draft
    own = attempt(write)
    checks.agree(job, "checkpoint(written)")  # unlike the gather, this sleeps while it waits
    written = comm.gather(own)
    outcome: Path | OSError = comm.bcast(attempt(lambda: finish(written)) if written else None)
    return outcome
