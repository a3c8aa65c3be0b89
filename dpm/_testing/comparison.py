"""Comparing two results element by element, when their floats may have been rounded differently."""

from typing import Any, NamedTuple

import numpy as np
from dpm._base import equality, tensors
from numpy.typing import NDArray

# What cancellation leaves of an element, as multiples of its epsilon: the least is that of a sum
# of a million small terms, and the most that of a long chain of sums.
_LEAST_NOISE, _MOST_NOISE = 2.0**-20, 2.0**12
_WIDEST_GAP = 1e-6  # beyond this, a small element's difference is never put down to a large one


class Tolerance(NamedTuple):
    rtol: float
    atol: float


class Difference(NamedTuple):
    text: str
    is_reordering: bool = False  # whether the same values have come in another order


def are_close(a: NDArray[Any], b: NDArray[Any], tolerance: Tolerance) -> NDArray[np.bool_]:
    """Say of each element whether it is close, or differs by the rounding of a larger one."""
    with np.errstate(all="ignore"):
        close = np.asarray(np.isclose(b, a, *tolerance, equal_nan=True))
        if close.all():
            return close
        epsilon, gap = float(np.finfo(a.dtype).eps), np.abs(a - b).astype(float)
        sizes = np.sort(np.abs(a[np.isfinite(a)]).astype(float))
        least = np.searchsorted(sizes, gap / min(tolerance.rtol, _MOST_NOISE * epsilon))
        most = np.searchsorted(sizes, gap / (_LEAST_NOISE * epsilon), "right")
        return np.asarray(close | ((least < most) & (gap < _WIDEST_GAP)))


def _as_floats(value: Any) -> NDArray[Any] | None:
    """Return a float, or a plain array or a list of floats, as an array."""
    if type(value) in (list, tuple):
        if not value or not all(isinstance(it, (float, complex, np.inexact)) for it in value):
            return None
    elif type(value) is not np.ndarray and not equality.is_number(value):
        return None
    array = np.asarray(value)
    return array if array.dtype.kind in "fc" else None


def _is_whole(a: Any, b: Any) -> bool:
    """A list of floats is judged as an array, in which one may be the rounding of another."""
    return type(a) is type(b) and _as_floats(a) is not None and _as_floats(b) is not None


def _describe(pair: equality.Pair, tolerance: Tolerance) -> str | None:
    a, b, path, _ = pair
    x, y = _as_floats(a), _as_floats(b)
    if x is not None and y is not None and x.shape == y.shape:
        alike = are_close(x, y, tolerance)
    elif type(a) is type(b) is np.ndarray and (a.shape, a.dtype) == (b.shape, b.dtype):
        x, y, alike = a, b, np.asarray(a == b)
    else:
        return f"{path} is {a!r:.400} at a fixed size, but {b!r:.400}"
    if alike.all():
        return None
    index = np.unravel_index(alike.argmin(), alike.shape)
    path += f"[{', '.join(map(str, index))}]" if index else ""
    text = f"{path} is {x[index].item()!r} at a fixed size, but {y[index].item()!r}"
    if x.dtype.kind in "fc":
        largest = np.abs(x[np.isfinite(x)]).max(initial=0)
        if abs(x[index].item() - y[index].item()) <= tolerance.rtol * largest:
            text += " (pass atol if that is rounding)"
    return text


def _sort(value: Any) -> Any:
    """Return the elements in an order that depends only on their values, or None."""
    if tensors.framework_of(value):
        value = tensors.as_array(value)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return np.sort(np.asarray(value), axis=None)
    if isinstance(value, (list, tuple, np.ndarray)):
        try:
            return sorted(value)
        except (TypeError, ValueError, RuntimeError):
            return sorted(value, key=repr)
    return None


def _find_text(a: Any, b: Any, tolerance: Tolerance) -> tuple[str, equality.Pair] | None:
    for pair in equality.find_differences(a, b, _is_whole):
        if text := _describe(pair, tolerance):
            return text, pair
    return None


def find_difference(a: Any, b: Any, tolerance: Tolerance, where: str) -> Difference | None:
    if not (found := _find_text(a, b, tolerance)):
        return None
    text, pair = found
    for holder in pair.lineage():
        x, y = _sort(holder.a), _sort(holder.b)
        if x is not None and y is not None and not _find_text(x, y, tolerance):
            return Difference(where + text, is_reordering=True)
    return Difference(where + text)
