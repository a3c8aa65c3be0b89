"""Reading a checkpoint at any size: each member maps the files that overlap its part."""

import pickle
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from dpm import _core
from dpm._base import checks, mpi_library
from dpm._base.errors import UsageError
from dpm._base.run_options import RUN_OPTIONS
from dpm._base.stderr import say
from dpm._checkpoint import files, folder, old_calls, soundness
from dpm._data import sharing
from dpm._data.history import Change
from dpm._data.parts import Files, Source
from dpm._data.store import Loop, Store, walk
from dpm._files import inputs, script
from dpm._fingerprint import calls

Values = Callable[[], dict[str, Any]]  # returns those of the call, as calls.values_of does


class Settings(NamedTuple):
    root: Path
    every: int | None
    call: calls.Call  # as the run began
    accepts_changes: bool = False  # resume="changed"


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
        except (files.Damaged, files.Unreadable):  # the resume will tell which
            continue
    return None


def _list(root: Path) -> tuple[folder.Lineage, list[Path]]:
    try:
        return folder.start_lineage(root), folder.newest_first(root)
    except OSError as error:
        raise soundness.refuse_unreadable(root, socket.gethostname(), error) from None


def _find_sound(job: _core.Job, store: Store, root: Path) -> tuple[Path, files.Manifest] | None:
    """Return the newest checkpoint that is whole. Collective."""
    comm = mpi_library.wrap(job.inner)
    damaged: list[str] = []
    listed = checks.checked(job, "resume", lambda: _list(root)) if job.rank == 0 else None
    checks.agree(job, "resume()")
    store.checkpoint_lineage, paths = comm.bcast(listed)
    soundness.require_all_listed(job, root, paths)
    for path in paths:
        if not isinstance(found := soundness.check(job, path), str):
            for text in damaged if job.rank == 0 else ():
                say(f"{text}. Using {path.name}")
            return path, found
        damaged.append(f"{path} is damaged: {found}")
        store.checkpoint_lineage.damaged.append(path.name)
    if damaged:
        raise UsageError(f"{'; '.join(damaged)}. None is left. To start afresh, remove {root}")
    return None


def _read_loops(saved: dict[str, Any]) -> dict[str, Loop]:
    return {
        name: Loop(it["next_step"], it["finished"], it["steps"], _read_loops(it["inner"]))
        for name, it in saved.items()
    }


def read(job: _core.Job, store: Store, manifest: files.Manifest, saved: Files) -> None:
    """Read this member's declared data. Each kind's ``finish_load`` must follow."""
    values = saved.unpickle("values.pickle")
    dtypes = pickle.loads(values["dtypes"]) if "dtypes" in values else {}
    for kind in store.kinds:
        kind.load(Source(job.rank, job.size, manifest, values, dtypes, saved))
    sharing.restore(store.kinds, values.get(sharing.KEY))


def _compare(path: Path, manifest: files.Manifest, settings: Settings, values: Values) -> None:
    if "fingerprint" in manifest:
        found = settings.call.differences(manifest["fingerprint"])
    else:
        found = old_calls.differences(manifest["call"], settings.call, values())
    if "outputs" in manifest and not RUN_OPTIONS.is_relaunch:  # which checks those that it reads
        known = manifest["outputs"]
        found += inputs.differences(known["step_inputs"] | known["inputs"])
    if found and not settings.accepts_changes:
        remedy = 'pass resume="changed" to the run, or use `dpm run --resume changed`'
        if RUN_OPTIONS.is_relaunch:
            remedy = f"start the job again, and {remedy}"
        raise UsageError(f"{refuse(path, calls.summarize(found))}. To go on anyway, {remedy}")
    if found:
        say("\n  ".join([f"going on although this run differs from {path}:", *found]))


def _require_outputs(path: Path, store: Store, settings: Settings) -> None:
    """The steps before the save will not write their output again."""
    if not (harm := script.top_level.find_harm(store.outputs.protection())):
        return
    if not settings.accepts_changes:
        raise UsageError(
            f'{refuse(path, harm)}. To go on without that output, pass resume="changed". '
            f"{script.REMEDY}"
        )
    say(f"going on from {path}, although {harm}")


def _resume(path: Path, manifest: files.Manifest, store: Store, job: _core.Job) -> None:
    read(job, store, manifest, saved := Files(path))
    store.loops = _read_loops(manifest["loops"])
    for place, loop in walk(store.loops):
        loop.value = saved.unpickle("values.pickle").get("phases", {}).get(place)
    if "outputs" in manifest:
        store.outputs.adopt(manifest["outputs"])
    store.left_loop = manifest["loop"], *manifest["inner"]
    store.reached, store.dropped = manifest["reached"], manifest["dropped"]
    # The history goes on from the checkpoint's moment, on this job's clock.
    shift = store.paused_at - manifest["clock"]
    changes = (Change(*map(change.get, Change._fields)) for change in manifest["history"])
    store.history[:] = [(*change[:5], change.time + shift) for change in changes]
    store.schedule = {at: size for at, size in store.schedule.items() if not store.has_passed(*at)}


def load(job: _core.Job, store: Store, settings: Settings, values: Values) -> Loaded | None:
    """Fill an empty store from the newest sound checkpoint, if there is one. Collective."""
    if (found := _find_sound(job, store, settings.root)) is None:
        return None
    path, manifest = found
    if job.rank == 0:
        checks.checked(job, "resume", lambda: _compare(path, manifest, settings, values))
    checks.agree(job, "resume()")
    checks.checked(job, "resume", lambda: _resume(path, manifest, store, job))
    checks.agree(job, "resume()")
    if settings.accepts_changes and not RUN_OPTIONS.is_relaunch:
        store.outputs.accept_inputs()
    checks.checked(job, "resume", lambda: _require_outputs(path, store, settings))
    checks.agree(job, "resume()")
    for kind in store.kinds:
        kind.finish_load(job)
    store.steps_saved = store.count_steps()
    return Loaded(path, manifest["size"], sum(s["bytes"] for s in manifest["files"].values()))
