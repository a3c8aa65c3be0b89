"""Writing a checkpoint: each member its own files, and then rank 0 the manifest."""

from __future__ import annotations

import datetime
import pickle
from pathlib import Path
from typing import Any, NamedTuple

from dpm import _core
from dpm._base import checks, exact_pickles, mpi_library, payloads
from dpm._checkpoint import files, folder
from dpm._checkpoint.identity import Identity
from dpm._data import move
from dpm._data.history import Change
from dpm._data.store import Store
from numpy.typing import NDArray


class _Share(NamedTuple):
    """What one member has written, by the names of arrays and rows."""

    files: dict[str, files.Sums]
    parts: dict[str, dict[str, Any]]
    ghosts: dict[str, list[dict[str, Any]]]
    rows: dict[str, tuple[str, int]]


def _plan_share(
    store: Store, rank: int, objects: bytes | None
) -> tuple[_Share, dict[str, bytes | NDArray[Any]]]:
    share, member_file = _Share({}, {}, {}, {}), f"member-{rank}.pickle"
    contents: dict[str, bytes | NDArray[Any]] = {member_file: objects} if objects else {}
    for number, (name, block) in enumerate(store.blocks.items()):
        spec, parts = block.spec, []
        sides = {str(rank): (block.start, block.stop)}
        if spec.halo and not spec.periodic and block.stop > block.start:
            sides |= {"low": (-spec.halo, 0)} if block.start == 0 else {}
            if block.stop == spec.length:
                sides["high"] = spec.length, spec.length + spec.halo
        for side, (start, stop) in sides.items():
            parts.append({"file": f"array{number}-{side}.npy", "start": start, "stop": stop})
            contents[f"array{number}-{side}.npy"] = block.rows(start, stop)
        share.parts[name], *share.ghosts[name] = parts
    for number, (name, rows) in enumerate(store.shares.items()):
        file = member_file if isinstance(rows, list) else f"rows{number}-{rank}.npy"
        if not isinstance(rows, list):
            contents[file] = rows
        share.rows[name] = file, len(rows)
    return share, contents


def _pickle_objects(store: Store) -> bytes | None:
    lists = {name: rows for name, rows in store.shares.items() if isinstance(rows, list)}
    if not lists and not store.tallies:
        return None
    objects = {"rows": lists, "tallies": store.tallies}
    return exact_pickles.dumps(objects, "an item of rows, or a tally,")


def _pickle_dtypes(store: Store) -> bytes:
    """A .npy file drops a dtype's metadata and alignment, and cannot hold every layout."""
    arrays = {name: block.spec.dtype for name, block in store.blocks.items()}
    rows = {name: it.dtype for name, it in store.shares.items() if not isinstance(it, list)}
    return payloads.dumps_by_value({"arrays": arrays, "rows": rows})


def _describe(store: Store, shares: list[_Share], identity: Identity, now: float) -> files.Manifest:
    arrays = {
        name: {
            "shape": block.spec.shape,
            "dtype": str(block.spec.dtype),
            "axis": block.spec.axis,
            "halo": block.spec.halo,
            "periodic": block.spec.periodic,
            "parts": [share.parts[name] for share in shares],
            "ghosts": [ghost for share in shares for ghost in share.ghosts[name]],
        }
        for name, block in store.blocks.items()
    }
    rows = {}
    for name, own in store.shares.items():
        parts, start = [], 0
        for file, count in (share.rows[name] for share in shares):
            parts.append({"file": file, "start": start, "stop": (start := start + count)})
        rows[name] = {"kind": "list" if isinstance(own, list) else "array", "parts": parts}
    return {
        "created": datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
        "call": identity,
        "size": len(shares),
        "loop": store.left_loop,
        "loops": {name: vars(loop) for name, loop in store.loops.items()},
        "clock": now,
        "history": [Change(*change)._asdict() for change in store.history],
        "arrays": arrays,
        "rows": rows,
        "files": {name: sums for share in shares for name, sums in share.files.items()},
    }


def save(
    job: _core.Job, store: Store, fields: move.Fields, root: Path, identity: Identity
) -> Path | OSError:
    """Return the new checkpoint, or on every member the error that prevented it. Collective."""
    comm, is_first = mpi_library.wrap(job.inner), job.rank == 0
    objects = checks.checked(job, "checkpoint", lambda: _pickle_objects(store))
    checks.agree(job, "checkpoint()")

    def attempt(act: Any) -> Any:
        try:
            return act()
        except OSError as error:
            return error

    def write_share() -> _Share:
        share, contents = _plan_share(store, job.rank, objects)
        if is_first:
            values = {"state": fields, "once": store.once, "dtypes": _pickle_dtypes(store)}
            contents["values.pickle"] = pickle.dumps(values, 5)
        share.files.update({name: files.write(draft / name, c) for name, c in contents.items()})
        return share

    def finish(shares: list[Any]) -> Path:
        try:
            for share in shares:
                if isinstance(share, OSError):
                    raise share
            files.write_manifest(draft, _describe(store, shares, identity, job.now()))
            return folder.commit(draft, store.damaged_checkpoints)
        except OSError:
            folder.discard(draft)
            raise

    draft = comm.bcast(attempt(lambda: folder.begin(root)) if is_first else None)
    if isinstance(draft, OSError):
        return draft
    share = attempt(write_share)
    checks.agree(job, "checkpoint(written)")  # where a wait for the disk sleeps
    shares = comm.gather(share)
    outcome: Path | OSError = comm.bcast(attempt(lambda: finish(shares)) if shares else None)
    return outcome
