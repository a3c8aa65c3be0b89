"""Which dtypes can move, and copying into an array with no loss but a float's last digits."""

from typing import Any

import numpy as np
from dpm._base import payloads, tensors
from dpm._base.errors import refusal
from numpy.typing import NDArray

_NUMBERS = "biufc"
_SCALARS = frozenset({bool, int, float, complex, str, bytes})


def check_dtype(dtype: np.dtype[Any], what: str) -> None:
    if dtype.hasobject:
        kind, remedy = "object dtype", "keep Python objects in a list, with world.rows"
        if dtype.kind == "T":
            kind, remedy = "dtype", "use strings of a fixed width, such as 'U20', or rows in a list"
        problem = f"{what} has the {kind} {dtype}, whose items are pointers and cannot move"
        raise refusal(TypeError(f"{problem}; {remedy}"))
    if dtype.metadata or dtype.names:
        try:
            payloads.dumps_by_value(dtype)
        except Exception as error:
            raise refusal(TypeError(f"the dtype of {what} cannot be pickled: {error}")) from None


def describe_extras(values: Any) -> str | None:
    """Describe what the values carry beside their items, and how to do without it."""
    kind = type(values)
    if kind in _SCALARS or kind is np.ndarray or isinstance(values, np.generic):
        return None
    if isinstance(values, (list, tuple)):
        is_flat = set(map(type, values)) <= _SCALARS
        return None if is_flat else next(filter(None, map(describe_extras, values)), None)
    if isinstance(values, np.ma.MaskedArray):
        # NumPy's own test fails on records.
        if any(np.ma.getmaskarray(values).tobytes()):
            return "their mask. Use .filled(value), and keep the mask in an array of its own"
        return describe_extras(values.data)
    if kind.__module__.partition(".")[0] == "numpy":
        return None
    # Elsewhere than on an array, such an attribute may be a mere label, or a column.
    is_array = isinstance(values, np.ndarray)
    for name in ("unit", "units") if is_array else ("units",):
        if hasattr(values if is_array else kind, name) and getattr(values, name) is not None:
            if (unit := str(getattr(values, name))) in ("", "dimensionless"):
                return None
            return f"their unit, {unit}. Convert them to plain numbers in the unit that you want"
    if is_array and getattr(values, "__dict__", None):
        return f"the attributes of their class, {kind.__name__}. To drop those, use np.asarray"
    return None


def _with_object_fields(dtype: np.dtype[Any]) -> np.dtype[Any]:
    if dtype.subdtype:
        return np.dtype((_with_object_fields(dtype.base), dtype.shape))
    if dtype.names is None:
        return np.dtype(object)
    return np.dtype([("", _with_object_fields(dtype[name])) for name in dtype.names])


def _as_array(values: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return the values unchanged as an array. Tuples are records if the dtype has fields."""
    if dtype.names is not None and getattr(values, "dtype", None) == np.dtype(object):
        values = values.tolist()
    are_records = dtype.names is not None and isinstance(values, (list, tuple))
    return np.asarray(values, _with_object_fields(dtype) if are_records else None)


def _surely_fits(source: NDArray[Any], dtype: np.dtype[Any]) -> bool:
    """A quick look at numbers, which makes no copy."""
    old, new = source.dtype.kind, dtype.kind
    if old in _NUMBERS and new in _NUMBERS and np.can_cast(source.dtype, dtype):
        return True
    if (old in "iu" and new in "iuf") or old == new == "f":
        most: Any = float(np.finfo(dtype).max) if new == "f" else np.iinfo(dtype).max
        least = -most if new == "f" else np.iinfo(dtype).min
        return bool(least <= source.min().item() and source.max().item() <= most)
    return False


def _overflowing_time(source: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any] | None:
    """Return the earliest or the latest time if the dtype's unit cannot count that far.

    Since 2.5, NumPy raises for such a one, and does not say which it is.
    """
    for extreme in (np.fmin, np.fmax):  # which pass over NaT
        time: NDArray[Any] = extreme.reduce(source, axis=None, keepdims=True)
        try:
            time.astype(dtype)
        except OverflowError:
            return time
    return None


def _changed(source: NDArray[Any], dtype: np.dtype[Any]) -> Any:
    """Mark the items that a cast would do more to than round. Neither side has fields."""
    old, new = source.dtype.kind, dtype.kind
    if old in "mM" and new in _NUMBERS:
        return np.ones(source.shape, bool)  # they would lose their unit
    if old == "c" and new in "biuf":
        return (source.imag != 0) | _changed(source.real, dtype)
    if old in "SU" and new in _NUMBERS:
        return np.False_  # NumPy parses them, or raises
    if new in "SU":
        text = source.astype(object).astype(new) if old == "T" else source.astype(new)
        return text.astype(dtype) != text
    if old in "SUO" and new in "mM":
        source = source.astype(f"{new}8")  # in the unit that they need
    are_times = new in "mM" and source.dtype.kind == new
    if are_times and (time := _overflowing_time(source, dtype)) is not None:
        return source == time
    if new in "fc":
        cast = source.astype(dtype)
        if not (is_infinite := np.isinf(cast)).any():
            return is_infinite
        return is_infinite & (~np.isinf(source) if old in "fc" else cast != source)
    cast = source.astype(dtype)
    changed = cast.astype(source.dtype) != source
    if old in "iuf" and new in "iu":  # a change of sign comes back unchanged
        changed |= (cast < 0) != (source < 0)
    return changed & (source == source) if new in "mM" else changed  # NaT stays NaT


def _loss(source: NDArray[Any], dtype: np.dtype[Any]) -> str | None:
    """Describe the first thing that a cast would lose."""
    while dtype.subdtype:
        dtype = dtype.base
    if source.dtype == object and dtype.names is None:
        source = np.array(source.tolist())
    if source.dtype == dtype or source.size == 0:
        return None
    old, new = source.dtype.names, dtype.names
    if old is not None and new is not None:
        if len(old) != len(new) or (old != new and set(old) == set(new)):
            return f"the fields {old} would be copied by position into {new}"
        pairs = [(source[a], dtype[b]) for a, b in zip(old, new, strict=True)]
        for name, (_, to) in zip(old, pairs, strict=True):
            if (shape := source.dtype[name].shape) not in ((), to.shape):
                return f"the field {name!r} of shape {shape} would get the shape {to.shape}"
    elif new is not None:
        pairs = [(source, dtype[name]) for name in new]
    elif old is not None:
        pairs = [(source[name], dtype) for name in old]
    elif _surely_fits(source, dtype) or not (changed := _changed(source, dtype)).any():
        return None
    else:
        return f"{source[changed][0]!s:.60} ({source.dtype}) does not fit in {dtype}"
    return next(filter(None, (_loss(*pair) for pair in pairs)), None)


def copy_into(target: NDArray[Any], values: Any, name: str) -> None:
    """Do ``target[...] = values`` for the array of that name, or raise and write nothing."""
    dtype = target.dtype
    if type(values) is not np.ndarray or values.dtype != dtype:
        if tensors.framework_of(values):
            values = tensors.as_array(values)
        if extras := describe_extras(values):
            problem = f"array {name!r} holds plain items, so these values would lose {extras}"
            raise refusal(TypeError(problem))
        source = _as_array(values, dtype)
        try:
            with np.errstate(all="ignore"):
                loss = _loss(np.atleast_1d(source), dtype)
        except OverflowError as error:
            loss = str(error)
        if loss:
            raise refusal(
                ValueError(
                    f"array {name!r} would lose information: {loss}. Declare it with another "
                    "dtype or, if you mean it, convert the values first, as with .astype()"
                )
            )
        if source.dtype.kind == "c" and dtype.kind in "biuf":
            values = source.real  # or NumPy would warn of the zeros that it drops
    target[...] = values
