"""What a manifest must hold. One that passes can be used without further checks."""

from __future__ import annotations

import re
from typing import Any

from dpm._base import forms

OWN_FILE = re.compile(
    r"manifest\.json|values\.pickle|member-\d+\.pickle|(array|rows)\d+-(\d+|low|high)\.npy"
)
Shape = tuple[Any, ...]  # it ends in ... where only the number of rows is known

_COUNT, _SIZE, _ROW = range(2**63), range(1, 2**31), range(-(2**31), 2**63)
_PARTS = [{"file": OWN_FILE, "start": _ROW, "stop": _ROW}]
_LOOP = {"next_step": _COUNT, "finished": bool, "steps": (_COUNT, None)}
_CHANGE = {"step": _COUNT, "old_size": _SIZE, "new_size": _SIZE, "bytes_moved": _COUNT}
_ARRAY = {"shape": [_COUNT], "axis": _COUNT, "halo": range(2**31), "periodic": bool}

HEADING = {"format": str, "version": range(1, 2**31)}  # of any version
_BODY = {
    "call": {str: str},
    "size": _SIZE,
    "loop": str,
    "loops": {str: _LOOP},
    "clock": float,
    "history": [_CHANGE | {"pause": float, "time": float}],
    "arrays": {str: _ARRAY | {"parts": _PARTS, "ghosts": _PARTS}},
    "rows": {str: {"kind": re.compile("array|list"), "parts": _PARTS}},
    "files": {OWN_FILE: {"bytes": _COUNT, "crc32": _COUNT}},
}


def require(manifest: Any, form: Any) -> None:
    if problem := forms.find_problem(manifest, form, "manifest"):
        raise ValueError(problem)


def _count_rows(name: str, parts: list[dict[str, Any]], size: int) -> int:
    edges = [0, *(part["stop"] for part in parts)]
    if len(parts) != size or edges != sorted(edges) or edges[:-1] != [p["start"] for p in parts]:
        raise ValueError(f"the parts of {name!r} are not one for each member, end to end")
    return edges[-1]


def check(manifest: dict[str, Any]) -> None:
    """Raise ValueError unless the manifest has its form, and agrees with itself."""
    require(manifest, _BODY)
    size, named = manifest["size"], {"values.pickle"}
    if manifest["loop"] not in manifest["loops"]:
        raise ValueError(f"it lacks its running loop {manifest['loop']!r}")
    for name, array in manifest["arrays"].items():
        length, halo = _count_rows(name, array["parts"], size), array["halo"]
        sides = [(-halo, 0), (length, length + halo)] if halo and not array["periodic"] else []
        if (
            array["shape"][array["axis"] : array["axis"] + 1] != [length]
            or halo * (size if halo > 1 else 1) > length
            or [(ghost["start"], ghost["stop"]) for ghost in array["ghosts"]] != sides
        ):
            raise ValueError(f"the layout of array {name!r} does not match its parts")
        named |= {part["file"] for part in array["parts"] + array["ghosts"]}
    for name, rows in manifest["rows"].items():
        _count_rows(name, rows["parts"], size)
        if any(p["file"].endswith(".npy") != (rows["kind"] == "array") for p in rows["parts"]):
            raise ValueError(f"the files of rows {name!r} do not match their kind")
        named |= {part["file"] for part in rows["parts"]}
    if unlisted := named - manifest["files"].keys():
        raise ValueError(f"it has no checksum for {min(unlisted)}")


def shapes(manifest: dict[str, Any]) -> dict[str, Shape]:
    """Return the shape that each .npy file must have."""
    found: dict[str, Shape] = {}
    for array in manifest["arrays"].values():
        before, after = array["shape"][: array["axis"]], array["shape"][array["axis"] + 1 :]
        for part in array["parts"] + array["ghosts"]:
            found[part["file"]] = *before, part["stop"] - part["start"], *after
    for rows in manifest["rows"].values():
        for part in rows["parts"] if rows["kind"] == "array" else ():
            found[part["file"]] = part["stop"] - part["start"], ...
    return found
