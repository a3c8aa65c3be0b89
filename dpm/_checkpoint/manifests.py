"""What a manifest must hold. One that passes can be used without further checks."""

import re
from typing import Any

from dpm._base import forms
from dpm._data.kinds import KINDS
from dpm._data.parts import Shapes
from dpm._files import outputs

_NOUNS = "|".join(kind.noun for kind in KINDS if kind.has_npy_files)
OWN_FILE = re.compile(
    rf"manifest\.json|values\.pickle|member-\d+\.pickle|({_NOUNS})\d+-(\d+(-\d+)?|low|high)\.npy"
)

_COUNT, _SIZE = range(2**63), range(1, 2**31)
_LOOP: dict[str, Any] = {"next_step": _COUNT, "finished": bool, "steps": (_COUNT, None)}
_LOOP["inner"] = {str: _LOOP}
_CHANGE = {"step": _COUNT, "old_size": _SIZE, "new_size": _SIZE, "bytes_moved": _COUNT}

HEADING = {"format": str, "version": range(1, 2**31)}  # of any version
_BODY = {
    "call": {str: str},
    "code": {str: _COUNT},
    "size": _SIZE,
    "loop": str,
    "inner": [str],
    "loops": {str: _LOOP},
    "reached": {str: _COUNT},
    "dropped": {str: _COUNT},
    "clock": float,
    "history": [_CHANGE | {"pause": float, "time": float}],
    **{key: form for kind in KINDS for key, form in kind.manifest_form(OWN_FILE).items()},
    "files": {OWN_FILE: {"bytes": _COUNT, "crc32": _COUNT}},
}
_OPTIONAL = {"fingerprint": {str: str}, "outputs": outputs.FORM}


def require(manifest: Any, form: Any) -> None:
    if problem := forms.find_problem(manifest, form, "manifest"):
        raise ValueError(problem)


def shapes(manifest: dict[str, Any]) -> Shapes:
    """Return the files of the declared data, with the shape that each .npy file must have."""
    return {file: shape for kind in KINDS for file, shape in kind.find_files(manifest).items()}


def upgrade(manifest: dict[str, Any]) -> None:
    """Make a manifest of version 1 one of version 2, which has only added to it."""
    require(manifest, {"loops": {str: {}}})
    manifest |= {"code": {}, "inner": [], "reached": {}, "dropped": {}}
    for loop in manifest["loops"].values():
        loop["inner"] = {}


def check(manifest: dict[str, Any]) -> None:
    """Raise ValueError unless the manifest has its form, and agrees with itself."""
    require(manifest, _BODY | {key: form for key, form in _OPTIONAL.items() if key in manifest})
    loops = manifest["loops"]
    for name in (manifest["loop"], *manifest["inner"]):
        if name not in loops:
            raise ValueError(f"it lacks its running loop {name!r}")
        loops = loops[name]["inner"]
    if unlisted := {"values.pickle", *shapes(manifest)} - manifest["files"].keys():
        raise ValueError(f"it has no checksum for {min(unlisted)}")
