"""Finding, among all that a function refers to, what a newcomer could not share."""

import functools
import pickle
import sys
from collections.abc import Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from dpm._base import payloads, user_files
from dpm._base.errors import UsageError
from dpm._fingerprint import sources

_NOTHING = (int, ())


def _variables(fn: FunctionType, with_globals: bool) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        try:
            yield f"the variable {name!r} that {fn.__name__}() closes over", cell.cell_contents
        except ValueError:  # an empty cell
            continue
    yield f"a default argument of {fn.__name__}()", (fn.__defaults__, fn.__kwdefaults__)
    for name, attribute in sources.names_in(fn.__code__).loads if with_globals else ():
        value = fn.__globals__.get(name)
        if isinstance(value, ModuleType) and attribute and user_files.is_users(value.__name__):
            name, value = f"{name}.{attribute}", vars(value).get(attribute)
        yield f"the global variable {name!r} that {fn.__name__}() uses", value


def is_bound_to_this_job(obj: Any) -> bool:
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None:
        return False
    if isinstance(obj, (mpi.Datatype, mpi.Op, mpi.Info)):
        return not obj.is_predefined
    handles = mpi.Comm, mpi.Group, mpi.Win, mpi.File, mpi.Request, mpi.Message
    return isinstance(obj, handles) and bool(obj) and obj != mpi.COMM_SELF


class Discard:
    def write(self, data: bytes) -> None:
        pass


class _Scanner(pickle.Pickler):
    """Walks objects as pickling would, but past those that cannot be pickled."""

    def __init__(self, fn: Any) -> None:
        super().__init__(Discard(), pickle.HIGHEST_PROTOCOL)
        self._entry_module = getattr(fn, "__module__", None)
        self.pending: list[tuple[str, Any]] = []
        self.main_names: dict[str, Any] = {}
        self.found: Any = None

    def _note_name(self, obj: Any) -> None:
        name = getattr(obj, "__name__", "")
        if getattr(sys.modules["__main__"], name, None) is obj:
            self.main_names[name] = obj

    def _follow(self, obj: type | FunctionType) -> None:
        is_users = obj.__module__ == self._entry_module or user_files.is_users(obj.__module__)
        self._note_name(obj)
        if isinstance(obj, FunctionType):
            self.pending += _variables(obj, is_users)
        elif is_users:
            self.pending += [(f"a base of {obj.__name__}", obj.__bases__)]
            self.pending += [
                (f"the attribute {obj.__name__}.{name}", getattr(value, "__func__", value))
                for name, value in vars(obj).items()
            ]

    def reducer_override(self, obj: Any) -> Any:
        if obj is int:
            return NotImplemented
        if is_bound_to_this_job(obj):
            self.found = obj
        elif isinstance(obj, (type, FunctionType)):
            self._follow(obj)
        elif isinstance(obj, payloads.CACHED):
            self._note_name(obj)
            return (*_NOTHING, [obj.__wrapped__])
        elif isinstance(obj, (staticmethod, classmethod)):  # as under singledispatchmethod
            return (*_NOTHING, [obj.__func__])
        elif not isinstance(obj, np.ndarray) or obj.dtype.hasobject:
            try:
                parts = obj.__reduce_ex__(4)
            except Exception:
                return _NOTHING
            if not isinstance(parts, str):
                held = [list(part) if isinstance(part, Iterator) else part for part in parts[1:]]
                return (*_NOTHING, held)
        return _NOTHING


def _suspects(value: Any) -> list[tuple[str, Any]]:
    """The named parts of a value that is pickled part by part."""
    if isinstance(value, FunctionType):
        return list(_variables(value, True))
    if isinstance(value, (MethodType, functools.partial, payloads.CACHED)):
        names = ("__self__", "__func__", "__wrapped__", "func", "args", "keywords")
        return [("", getattr(value, name, None)) for name in names]
    kind = value if isinstance(value, type) else type(value)
    if not user_files.is_users(kind.__module__):
        return []
    attributes = [(n, v) for n, v in getattr(value, "__dict__", {}).items() if n != "_abc_impl"]
    return [("", kind)] + [(f"the attribute {kind.__name__}.{n}", v) for n, v in attributes]


def name_unpicklable(fn: Any, arguments: dict[str, Any]) -> str:
    """Name the innermost variable that cannot be pickled, with the remedy."""
    suspects = [*arguments.items(), ("the function", fn)]
    cause, seen = "", list[Any]()
    while suspects:
        where, value = suspects.pop()
        if not any(value is other for other in seen):
            seen.append(value)
            try:
                payloads.dumps_by_value(value, [])
            except Exception:
                cause = where or cause
                suspects = _suspects(value) + suspects
                if not isinstance(value, (type, FunctionType, payloads.CACHED)):
                    suspects = _suspects(value)  # code may fail only because it leads back here
    remedy = "make that inside the function, or in a module that it imports"
    return f". The cause is {cause}: {remedy}" if cause else ""


def scan(fn: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """Refuse MPI objects, and return the classes and functions used from ``__main__``.

    ``mpi4py.MPI`` must have been imported.
    """
    scanner = _Scanner(fn)
    scanner.pending += [*arguments.items(), ("the function", fn)]
    while scanner.pending:
        where, value = scanner.pending.pop()
        try:
            scanner.dump(value)
        except RecursionError:
            continue  # it cannot be pickled for a newcomer either
        if scanner.found is not None:
            raise UsageError(
                f"{where} holds an MPI object ({type(scanner.found).__name__}), which would mean "
                "something else in a new process. Use world.comm, or in helper code "
                "dpm.current_world().comm; and take the rank and the size from the world too. "
                "For launch processes alone, pass it as context="
            )
    return scanner.main_names
