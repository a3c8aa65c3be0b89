"""Comparing two results, whose floats may have been rounded differently."""

from typing import Any

import numpy as np
from dpm._base import payloads


def find_difference(a: Any, b: Any, rtol: float, where: str) -> str | None:
    parts: list[tuple[Any, Any, str]]
    if isinstance(a, dict) and isinstance(b, dict) and a.keys() == b.keys():
        parts = [(a[key], b[key], f"{where}[{key!r}]") for key in a]
    elif isinstance(a, (list, tuple)) and isinstance(b, (list, tuple)) and len(a) == len(b):
        parts = [(x, y, f"{where}[{i}]") for i, (x, y) in enumerate(zip(a, b, strict=True))]
    elif payloads.same(a, b) or _close(a, b, rtol):
        return None
    else:
        return f"{where} is {a!r:.400} at a fixed size, but {b!r:.400}"
    return next(filter(None, (find_difference(x, y, rtol, part) for x, y, part in parts)), None)


def _close(a: Any, b: Any, rtol: float) -> bool:
    floats = (float, complex, np.inexact, np.ndarray)
    if not (isinstance(a, floats) and isinstance(b, floats)) or np.shape(a) != np.shape(b):
        return False
    a, b = np.asarray(a), np.asarray(b)
    if a.dtype.kind not in "fc" or b.dtype.kind not in "fc":
        return False
    scale = np.abs(a[np.isfinite(a)]).max(initial=0)
    return np.allclose(b, a, rtol=0, atol=rtol * scale, equal_nan=True)
