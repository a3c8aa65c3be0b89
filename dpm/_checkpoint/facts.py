"""The keys of a manifest that the core leaves to Python: the loops, the history and the call."""

import pickle
from typing import Any

from dpm._base import forms
from dpm._data import packing
from dpm._data.datum import Datum
from dpm._data.history import Change
from dpm._data.store import Loop, Path, Store, walk
from dpm._files import outputs
from dpm._fingerprint.calls import Call

Manifest = dict[str, Any]
PHASES = "phases"  # in place of a kind's noun

_COUNT, _SIZE = range(2**63), range(1, 2**31)
_LOOP: dict[str, Any] = {"next_step": _COUNT, "finished": bool, "steps": (_COUNT, None)}
_LOOP["inner"] = {str: _LOOP}
_CHANGE = {"step": _COUNT, "old_size": _SIZE, "new_size": _SIZE, "bytes_moved": _COUNT}
_FORM = {
    "size": _SIZE,
    "loop": str,
    "inner": [str],
    "loops": {str: _LOOP},
    "reached": {str: _COUNT},
    "dropped": {str: _COUNT},
    "clock": float,
    "history": [_CHANGE | {"pause": float, "time": float}],
    "arrays": {str: {"kind": str}},
    "rows": {str: {"kind": str}},
    "values": [{"kind": str}],
    "shares": [{"kind": str}],
}
_OPTIONAL = {"fingerprint": {str: str}, "call": {str: str}, "outputs": outputs.FORM}


def require(manifest: Any, form: Any) -> None:
    if problem := forms.find_problem(manifest, form, "manifest"):
        raise ValueError(problem)


def check(manifest: Manifest) -> None:
    """Raise ValueError unless these keys have their form, and agree with each other."""
    require(manifest, _FORM)
    require(manifest, {key: form for key, form in _OPTIONAL.items() if key in manifest})
    loops = manifest["loops"]
    for name in (manifest["loop"], *manifest["inner"]):
        if name not in loops:
            raise ValueError(f"it lacks its running loop {name!r}")
        loops = loops[name]["inner"]


def _describe_loops(loops: dict[str, Loop]) -> dict[str, Any]:
    return {
        name: {"next_step": it.next_step, "finished": it.finished, "steps": it.steps}
        | {"inner": _describe_loops(it.inner)}
        for name, it in loops.items()
    }


def describe(store: Store, position: Path, first_change: int, call: Call, now: float) -> Manifest:
    return {
        "fingerprint": call.digests(store.fresh_paths),
        "outputs": store.outputs.describe(),
        "has_old_names": bool(store.old_names),
        "loop": position[0],
        "inner": position[1:],
        "loops": _describe_loops(store.loops),
        "reached": store.reached,
        "dropped": store.dropped,
        "clock": now,
        "history": [Change(*change)._asdict() for change in store.history[first_change:]],
    }


def pack_phases(store: Store) -> list[Datum]:
    values = {path: loop.value for path, loop in walk(store.loops) if loop.value}
    return [packing.of_bytes(PHASES, "", pickle.dumps(values, 5))] if values else []


def _read_loops(saved: dict[str, Any]) -> dict[str, Loop]:
    return {
        name: Loop(it["next_step"], it["finished"], it["steps"], _read_loops(it["inner"]))
        for name, it in saved.items()
    }


def adopt(store: Store, manifest: Manifest, phases: list[Datum]) -> None:
    store.loops, values = _read_loops(manifest["loops"]), dict(packing.unpack(phases)).get("", {})
    for place, loop in walk(store.loops):
        loop.value = values.get(place)
    if "outputs" in manifest:
        store.outputs.adopt(manifest["outputs"])
    store.left_loop = manifest["loop"], *manifest["inner"]
    store.reached, store.dropped = manifest["reached"], manifest["dropped"]
    # The history goes on from the checkpoint's moment, on this job's clock.
    shift = store.paused_at - manifest["clock"]
    changes = (Change(*map(change.get, Change._fields)) for change in manifest["history"])
    store.history[:] = [(*change[:5], change.time + shift) for change in changes]
    store.schedule = {at: size for at, size in store.schedule.items() if not store.has_passed(*at)}
