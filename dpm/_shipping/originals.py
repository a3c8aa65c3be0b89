"""Changing in place an object that a module's import has made in both processes.

A copy in its stead would be cut off from whatever else holds the receiver's own: a view of an
array, a library's internals, a C pointer. Such an object is an *original*, and goes by its place.
"""

import contextlib
import contextvars
import copy
import importlib
import sys
from typing import Any

import numpy as np
from dpm._base.errors import UsageError
from dpm._fingerprint.graph import checksum
from dpm._fingerprint.nodes import ABSENT, ATOMS
from dpm._shipping import modules, places, rebuilding
from dpm._shipping.places import Place, Step

_LARGEST_SETTING = 256
_ARRAYS = np.ndarray, np.memmap


def is_data(value: Any) -> bool:
    if type(value) in (tuple, list, set, frozenset, dict):
        parts = [*value, *value.values()] if type(value) is dict else value
        return ATOMS.issuperset(map(type, parts)) or all(is_data(it) for it in parts)
    is_numpys = type(value) is np.ndarray or isinstance(value, np.generic)
    return type(value) in ATOMS or (is_numpys and not value.dtype.hasobject)


def fingerprint(value: Any) -> int:
    return checksum(np.asarray(value) if type(value) is np.memmap else value)


def list_settings(value: Any) -> dict[str, Any]:
    """Return copies of an object's small and plain attributes."""
    found = getattr(value, "__dict__", {}).items()
    return {
        k: copy.deepcopy(v) for k, v in found if sys.getsizeof(v) < _LARGEST_SETTING and is_data(v)
    }


def _look_up(place: Place) -> Any:
    module = importlib.import_module(place[0])
    noted = modules.imported.get(place[0])
    return noted.find_original(place) if noted else places.get(module, *place[1:])


def _refuse(place: Place, why: str) -> UsageError:
    return UsageError(
        f"{places.spell(place[0], place[1:])} cannot be sent to another process, since {why}. Set "
        "it inside the function, or in an initializer"
    )


def keep(place: Place, sign: Any = None) -> Any:
    """Return the receiver's own as it is. With a ``sign``, it must be equal to the sender's."""
    own = _look_up(place)
    if sign is not None and modules.sign(own) != sign:
        raise _refuse(place, "it is very large, and the import there makes other values")
    return None if own is ABSENT else own


def _claim(place: Place) -> tuple[Any, bool]:
    """Return the receiver's own, and whether it may be changed."""
    rebuilding.receiver.note_refill(place)
    own = _look_up(place)
    return own, own is ABSENT or not rebuilding.receiver.own.covers(place)


def refill_parts(place: Place, kind: type, steps: list[Step], parts: dict[Step, Any]) -> Any:
    """A step without a part keeps the receiver's own."""
    own, may_change = _claim(place)
    if type(own) is not kind and may_change:
        own = next(it for it in kind.__mro__ if it.__module__ == "builtins").__new__(kind)  # type: ignore[call-overload]
    present = places.parts_of(own, is_thorough=True) or {}
    if may_change and list(present) != steps:
        for step in reversed(present):
            places.put(own, step, ABSENT)
    for step in steps if may_change else ():
        places.put(own, step, parts.get(step, present.get(step)))
    return own


def _is_mutable_record(value: Any) -> bool:
    """One that hashes by its value, as a unit does, may be a constant of its library."""
    kind: Any = type(value)
    is_mutable = kind.__hash__ in (None, object.__hash__)
    return (
        is_mutable
        and bool(getattr(value, "__dict__", None))
        and kind.__basicsize__ <= rebuilding.PLAIN_BYTES
    )


def _overwrite(own: Any, new: Any) -> Any:
    """Return the own object with the new one's content, or else the new one."""
    if type(own) is not type(new):
        return new
    if isinstance(own, np.ndarray):
        if (own.shape, own.dtype) != (new.shape, new.dtype) or type(own) not in _ARRAYS:
            return new
        if not own.flags.writeable:
            return new
        own[...] = new
    elif isinstance(own, (dict, set)):
        own.clear()
        own.update(new)
    elif isinstance(own, (list, bytearray)):
        own[:] = new
    elif isinstance(own, contextvars.ContextVar):
        rebuilding.set_in_context(own, rebuilding.read_context(new))
    elif _is_mutable_record(new):
        vars(own).update(vars(new))
    else:
        return new
    return own


def refill(place: Place, digest: int | None, number: int, settings: dict[str, Any]) -> Any:
    """``number`` is the definition of the sender's. ``settings`` are its plain attributes."""
    own, may_change = _claim(place)
    if not may_change and place in rebuilding.receiver.own.altered:
        rebuilding.receiver.own.check(place, rebuilding.receiver.load_afresh(number))
    if not may_change or (digest is not None and fingerprint(own) == digest):
        return own
    try:
        return _overwrite(own, rebuilding.receiver.load_afresh(number))
    except Exception as error:
        if own is ABSENT or not settings:
            raise _refuse(place, f"unpickling it raises {error!r}") from None
    for name, value in settings.items():
        with contextlib.suppress(Exception):
            places.put(own, name, _overwrite(places.get(own, name), value))
    return own
