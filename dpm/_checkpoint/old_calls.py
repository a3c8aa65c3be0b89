"""Comparing with a checkpoint that has no fingerprint, as far as its ``call`` allows.

That has a short text for each path, as in ``{"argument 1.dt": "0.5"}``.
"""

import re
import zlib
from types import FunctionType, MethodType
from typing import Any

import numpy as np
from dpm._fingerprint import calls
from dpm._fingerprint.nodes import ATOMS

_LONGEST_TEXT = 60
_START = re.compile(r"argument (\d+|'[^']*')|the function, (self|variable )")


def _spell(value: Any) -> str | None:
    if type(value) in ATOMS:
        text = repr(value)
    elif isinstance(value, np.generic):
        text = str(value)
    elif isinstance(value, (FunctionType, MethodType)):
        text = value.__qualname__
    elif type(value) is np.ndarray and not value.dtype.hasobject:
        checksum = zlib.crc32(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
        text = f"array {value.shape} of {value.dtype.str}, checksum {checksum}"
    else:
        return None
    if len(text) <= _LONGEST_TEXT:
        return text
    return f"{text[:_LONGEST_TEXT]}... (checksum {zlib.crc32(text.encode(errors='replace'))})"


def differences(saved: dict[str, str], call: calls.Call, values: dict[str, Any]) -> list[str]:
    """``values`` are those of the present call, by path."""
    starts = call.labels | {"the function, self": "self", "the function, variable ": ""}
    found = [f"{label} is new" for label in call.labels if label not in saved]
    for label, old in saved.items():
        start = match[0] if (match := _START.match(label)) else ""
        path = starts.get(start, start) + label.removeprefix(start)
        if label == start and start not in starts:
            found.append(f"{label} is missing")
        elif path in values and old != "as above" and (new := _spell(values[path]) or old) != old:
            is_secret = isinstance(values[path], (str, bytes))
            found.append(f"{path} differs" if is_secret else f"{path} was {old}, but is now {new}")
    return found
