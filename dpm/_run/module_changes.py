"""Recording what a module holds, finding what has changed since, and changing another alike.

A change names the innermost place that differs. What lies beside it, such as a lock in the same
dict, is then left as each process made it. ``import dpm`` loads this, so it cannot import NumPy.
"""

import contextlib
import enum
import functools
import pickle
import sys
import weakref
import zlib
from collections.abc import Callable, Iterator
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

from dpm._base.singledispatch import is_dispatcher

Step = tuple[str, Any]  # "attribute", "item" or "overload", with its name, key or type
Path = tuple[Step, ...]
MISSING = object()

_ATOMS = {type(None), bool, int, float, complex, str, bytes}
_MOST_PARTS = 1000  # a larger container is compared, and sent, as a whole
_DEEPEST = 20
_NAMESPACES = {"types.SimpleNamespace", "argparse.Namespace"}
_GENERATORS = ("random", "_random", "numpy.random")


class Change(NamedTuple):
    path: Path
    action: str  # "set", "delete", or "refill" to keep the object and so its other names
    value: Any = None


class _Checksum:
    """A file to pickle into, which keeps nothing. Pass ``add`` as the ``buffer_callback``."""

    def __init__(self) -> None:
        self.value = 0

    def write(self, data: Any) -> None:
        self.value = zlib.crc32(data, self.value)

    def add(self, buffer: pickle.PickleBuffer) -> None:
        self.write(buffer.raw())


def checksum(value: Any) -> int | None:
    """Sum a value's pickle without copying its arrays, or give None if it has none."""
    file = _Checksum()
    try:
        pickle.Pickler(file, 5, buffer_callback=file.add).dump(value)
    except Exception:
        return None
    return file.value


def _is_array(value: Any) -> bool:
    return type(value) is getattr(sys.modules.get("numpy"), "ndarray", None)


def _is_opaque(value: Any) -> bool:
    """Whether only the value's identity counts. Drawing from a generator does not set it."""
    kind = type(value)
    if _is_array(value):
        return not value.flags.writeable or type(value.base).__name__ in ("mmap", "memmap")
    return (
        issubclass(kind, (ModuleType, enum.Enum, enum.EnumMeta, Iterator))
        or kind.__name__ == "memmap"
        or any(str(base.__module__).startswith(_GENERATORS) for base in kind.__mro__)
    )


def _attributes(value: Any) -> dict[Step, Any]:
    found = {}
    with contextlib.suppress(AttributeError):
        found = dict(object.__getattribute__(value, "__dict__"))
    for base in type(value).__mro__:
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if type(slot) is MemberDescriptorType:
                with contextlib.suppress(AttributeError):  # an empty slot
                    found[name] = slot.__get__(value)
    # The interpreter adds names with two underscores as it goes, but none for a function.
    return {
        ("attribute", name): part
        for name, part in found.items()
        if not str(name).startswith("__") or type(part) is FunctionType
    }


class _Record(NamedTuple):
    identity: int
    kind: type
    parts: dict[Step, Any] | None  # a record of each, or the atom itself
    checksum: int | None  # if there are no parts
    held: Any  # where the identity is all there is, no other object may take it over


# So that an array which several modules import is summed once.
_arrays: dict[int, _Record] = {}


class Baseline:
    """What a module held at one time. It keeps no array or container alive."""

    def __init__(self, module: ModuleType, is_users: Callable[[str], bool]) -> None:
        self.module, self._is_users = module, is_users
        self._root: _Record = self._record(module, {}, 0)

    def assume(self, name: str, value: Any) -> None:
        """Take it that the import gave a name an equal of that value, in the present object."""
        assert self._root.parts is not None
        present = vars(self.module).get(name, MISSING)
        self._root.parts["attribute", name] = self._as_if(value, present)

    def _as_if(self, value: Any, present: Any) -> Any:
        record = self._record(value, {}, 1)
        if type(record) is not _Record or type(present) is not type(value):
            return record
        if record.parts:
            old, new = self._parts(value) or {}, self._parts(present) or {}
            record.parts.update({step: self._as_if(old[step], new.get(step)) for step in old})
        return record._replace(identity=id(present))

    def _parts(self, value: Any, most: float = _MOST_PARTS) -> dict[Step, Any] | None:
        kind, parts = type(value), None
        if kind is FunctionType and not value.__dict__:  # most of what a module holds
            return {}
        if value is self.module:
            return _attributes(value)
        if issubclass(kind, (type, FunctionType)):
            if value.__module__ != self.module.__name__:
                return {}
            if is_dispatcher(value):
                return {("overload", key): part for key, part in value.registry.items()}
            return _attributes(value)
        if issubclass(kind, (dict, list, tuple)):
            if len(value) > most:
                return None
            items = list(dict.items(value)) if issubclass(kind, dict) else enumerate(value)
            parts = {("item", key): part for key, part in items}
        if f"{kind.__module__}.{kind.__name__}" in _NAMESPACES or self._is_users(kind.__module__):
            parts = (parts or {}) | _attributes(value)
        return parts

    def _record(self, value: Any, seen: dict[int, _Record], depth: int) -> Any:
        identity, kind = id(value), type(value)
        if kind in _ATOMS:
            return value
        if known := seen.get(identity) or _arrays.get(identity):
            return known
        if depth > _DEEPEST or (depth and _is_opaque(value)):
            return _Record(
                identity, kind, None, None, weakref.ref(value) if _is_array(value) else value
            )
        parts, total = self._parts(value), None
        if parts is None and (total := checksum(value)) is None:
            parts = self._parts(value, float("inf"))
        held = value if total is None and not parts and not issubclass(kind, (dict, list)) else None
        if _is_array(value):
            held = weakref.ref(value, functools.partial(_arrays.pop, identity))
            _arrays[identity] = _Record(identity, kind, None, total, held)
        recorded: dict[Step, Any] = {}
        record = _Record(identity, kind, None if parts is None else recorded, total, held)
        seen[identity] = record
        for step, part in (parts or {}).items():
            recorded[step] = self._record(part, seen, depth + 1)
        return record

    def changes(self, sums: dict[int, int | None] | None) -> Iterator[Change]:
        """``sums`` caches checksums by id. With None, what only a checksum shows is left out."""
        return self._compare((), self._root, self.module, sums, set())

    def _compare(
        self, path: Path, old: Any, new: Any, sums: dict[int, int | None] | None, seen: set[int]
    ) -> Iterator[Change]:
        if type(old) is not _Record:
            if type(old) is not type(new) or old != new:
                yield Change(path, "set", new)
        elif (old.identity, old.kind) != (id(new), type(new)) or (
            _is_array(new) and old.held() is None
        ):
            yield Change(path, "set", new)
        elif old.checksum is not None and sums is not None:
            if id(new) not in sums:
                sums[id(new)] = checksum(new)
            if sums[id(new)] != old.checksum:
                yield Change(path, "refill", new)
        elif old.parts is not None and id(new) not in seen:
            seen.add(id(new))
            parts = self._parts(new, len(old.parts) + _MOST_PARTS)
            if parts is None or (issubclass(old.kind, list) and len(parts) != len(old.parts)):
                yield Change(path, "refill", new)
                return
            yield from (Change((*path, step), "delete") for step in old.parts if step not in parts)
            for step, part in parts.items():
                if (before := old.parts.get(step, MISSING)) is not part:
                    yield from self._compare((*path, step), before, part, sums, seen)

    def places(self) -> Iterator[tuple[Path, Any]]:
        """Each mutable value of the module or of its classes, which a script may import by name."""
        pending: list[tuple[Path, Any]] = [((), self.module)]
        for path, holder in pending:
            for step, part in (self._parts(holder) or {}).items():
                if issubclass(type(part), type):
                    pending += [((step,), part)] * (not path)
                elif not (type(part) in _ATOMS or callable(part) or _is_opaque(part)):
                    yield (*path, step), part


def find(holder: Any, path: Path) -> Any:
    """Return what is at the path, or MISSING."""
    for how, key in path:
        if how == "attribute":
            holder = _attributes(holder).get((how, key), MISSING)
        elif how == "overload":
            holder = getattr(holder, "registry", {}).get(key, MISSING)
        elif isinstance(holder, dict):
            holder = dict.get(holder, key, MISSING)
        else:
            is_there = isinstance(holder, (list, tuple)) and key in range(len(holder))
            holder = holder[key] if is_there else MISSING
    return holder


def _refill(old: Any, new: Any) -> bool:
    if type(old) is not type(new):
        return False
    if _is_array(old) and old.flags.writeable and (old.shape, old.dtype) == (new.shape, new.dtype):
        old[...] = new
    elif isinstance(old, (list, bytearray)):
        old[:] = new
    elif isinstance(old, (dict, set)):
        old.clear()
        old.update(new)
    else:
        return False
    return True


def apply(module: ModuleType, change: Change) -> None:
    path, action, value = change
    holder, (how, key) = find(module, path[:-1]), path[-1]
    old = find(holder, path[-1:])
    if holder is MISSING:
        raise LookupError("the import here did not make what holds it")
    if old is (MISSING if action == "delete" else value):
        return
    if action == "refill" and _refill(old, value):
        return
    if how == "overload":
        holder.register(key, value)
    elif how == "item" and action == "delete":
        del holder[key]
    elif how == "item":
        holder[key] = value
    else:
        base: Any = type if isinstance(holder, type) else object  # past a frozen dataclass's guard
        if action == "delete":
            base.__delattr__(holder, key)
        else:
            base.__setattr__(holder, key, value)


def spell(module_name: str, path: Path) -> str:
    steps = (f".{key}" if how == "attribute" else f"[{key!r:.60}]" for how, key in path)
    return module_name + "".join(steps)
