"""Reading a checkpoint at any size: each member maps the files that overlap its part."""

from __future__ import annotations

import functools
import pickle
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from dpm import _core
from dpm._base import checks, mpi_library, payloads
from dpm._base.errors import UsageError
from dpm._checkpoint import files, folder, identity, manifests
from dpm._data.array import Block, Spec, check_halo
from dpm._data.history import Change
from dpm._data.rows import RowType, Share
from dpm._data.store import Loop, Store
from numpy.typing import NDArray


class Loaded(NamedTuple):
    path: Path
    old_size: int
    bytes_read: int


def refuse(path: Path, difference: str) -> UsageError:
    return UsageError(
        f"the checkpoint {path} does not fit this run: {difference}. To start afresh, remove "
        f"{path.parent} or choose another directory"
    )


def newest_size(root: Path) -> int | None:
    for path in folder.newest_first(root):
        try:
            return int(files.read_manifest(path)["size"])
        except files.Damaged:
            continue
    return None


def _find_sound(job: _core.Job, store: Store, root: Path) -> tuple[Path, files.Manifest] | None:
    """Return the newest checkpoint that is whole. The members share the checking."""
    comm = mpi_library.wrap(job.inner)
    damaged: list[str] = []
    for path in comm.bcast(folder.newest_first(root) if job.rank == 0 else None):

        def check(path: Path = path) -> files.Manifest | str:
            try:
                manifest = files.read_manifest(path)
                shapes = manifests.shapes(manifest)
                for name, sums in list(manifest["files"].items())[job.rank :: job.size]:
                    files.verify(path / name, sums, shapes.get(name))
            except files.Damaged as damage:
                return f"{path} is damaged: {damage}"
            return manifest

        found = checks.checked(job, "resume", check)
        checks.agree(job, "resume()")
        problem = comm.allreduce(found if isinstance(found, str) else "", max)
        if not problem and not isinstance(found, str):
            for text in damaged if job.rank == 0 else ():
                warnings.warn(f"dpm: {text}. Using {path.name}", RuntimeWarning, stacklevel=2)
            return path, found
        damaged.append(problem)
        store.damaged_checkpoints.append(path.name)
    if damaged:
        raise UsageError(f"{'; '.join(damaged)}. None is left. To start afresh, remove {root}")
    return None


def _overlaps(
    parts: list[dict[str, Any]], start: int, stop: int
) -> Iterator[tuple[str, int, int, int]]:
    """Each file that has some of those rows: where it starts, and which of them it has."""
    for part in parts:
        if (low := max(start, part["start"])) < (high := min(stop, part["stop"])):
            yield part["file"], part["start"], low, high


def _copy(target: NDArray[Any], path: Path, index: Any) -> None:
    """As bytes, since the file may give its items another dtype."""
    if target.nbytes:
        raw = f"V{target.itemsize}"
        target.view(raw)[...] = files.map_array(path)[index].view(raw)


def _read_block(
    path: Path, name: str, saved: dict[str, Any], dtype: np.dtype[Any] | None, size: int, rank: int
) -> Block:
    if dtype is None:
        dtype = files.map_array(path / saved["parts"][0]["file"]).dtype
    spec = Spec(tuple(saved["shape"]), dtype, saved["axis"], saved["halo"], saved["periodic"])
    check_halo(name, spec, size)
    block = Block(spec, size, rank)
    block.clear_ghosts()
    wanted = _overlaps(saved["parts"], block.start, block.stop)
    ghosts = _overlaps(saved["ghosts"], block.start - spec.halo, block.stop + spec.halo)
    for file, first, low, high in (*wanted, *(ghosts if block.stop > block.start else ())):
        _copy(block.rows(low, high), path / file, spec.rows(low - first, high - first))
    return block


def _read_rows(
    path: Path,
    name: str,
    saved: dict[str, Any],
    dtype: np.dtype[Any] | None,
    size: int,
    rank: int,
    unpickle: Callable[..., Any],
) -> Share:
    parts = saved["parts"]
    start, stop = _core.block(parts[-1]["stop"], size, rank)
    if size == len(parts):
        start, stop = parts[rank]["start"], parts[rank]["stop"]
    if saved["kind"] == "list":
        spans = [(file, slice(a - at, b - at)) for file, at, a, b in _overlaps(parts, start, stop)]
        return [item for file, span in spans for item in unpickle(file)["rows"][name][span]]
    first = files.map_array(path / parts[0]["file"])
    rows = RowType(first.shape[1:], first.dtype if dtype is None else dtype).allocate(stop - start)
    for file, at, low, high in _overlaps(parts, start, stop):
        _copy(rows[low - start : high - start], path / file, slice(low - at, high - at))
    return rows


def _read(
    path: Path, manifest: files.Manifest, store: Store, job: _core.Job, now: identity.Identity
) -> None:
    unpickle = functools.cache(lambda file: pickle.loads((path / file).read_bytes()))
    values, size, rank = unpickle("values.pickle"), job.size, job.rank
    if difference := identity.difference(manifest["call"], now):
        raise refuse(path, difference)
    # Without this optional key, the .npy files give the dtypes.
    dtypes = pickle.loads(values["dtypes"]) if "dtypes" in values else {"arrays": {}, "rows": {}}
    for name, array in manifest["arrays"].items():
        store.blocks[name] = _read_block(path, name, array, dtypes["arrays"].get(name), size, rank)
    for name, rows in manifest["rows"].items():
        store.shares[name] = _read_rows(
            path, name, rows, dtypes["rows"].get(name), size, rank, unpickle
        )
    for old_rank in range(rank, manifest["size"], size):
        if (file := f"member-{old_rank}.pickle") in manifest["files"]:
            store.merge_tallies(unpickle(file)["tallies"])
    store.fields = {name: payloads.loads(data) for name, data in values["state"].items()}
    store.once = values["once"]
    store.loops = {
        name: Loop(it["next_step"], it["finished"], it["steps"])
        for name, it in manifest["loops"].items()
    }
    store.left_loop = manifest["loop"]
    # The history goes on from the checkpoint's moment, on this job's clock.
    shift = store.paused_at - manifest["clock"]
    changes = (Change(*map(change.get, Change._fields)) for change in manifest["history"])
    store.history[:] = [(*change[:5], change.time + shift) for change in changes]
    for name, step in list(store.schedule):
        loop = store.loops.get(name)
        if loop and (loop.finished or step <= loop.next_step):
            del store.schedule[name, step]


def load(job: _core.Job, store: Store, root: Path, now: identity.Identity) -> Loaded | None:
    """Fill an empty store from the newest sound checkpoint, if there is one. Collective."""
    if (found := _find_sound(job, store, root)) is None:
        return None
    path, manifest = found
    checks.checked(job, "resume", lambda: _read(path, manifest, store, job, now))
    checks.agree(job, "resume()")
    for key, block in enumerate(store.blocks.values()):
        job.update_halo(block.spec.layout, block.padded, key)
    store.steps_saved = store.count_steps()
    return Loaded(path, manifest["size"], sum(s["bytes"] for s in manifest["files"].values()))
