"""What a shipped pickle calls, to make code again and to find what its receiver has already."""

import builtins
import contextvars
import enum
import functools
import importlib
import sys
import threading
import uuid
import weakref
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from cloudpickle import cloudpickle as tracker
from dpm import _core
from dpm._base import payloads, user_files
from dpm._fingerprint.nodes import ABSENT
from dpm._shipping import modules, places, scopes

PLAIN_BYTES = type("Plain", (), {}).__basicsize__  # of an instance that is no more than its dict

receiver: Any = None  # that is unpickling
# The classes that have come by value. They go back as the keys under which cloudpickle knows them,
# because a copy's methods would replace those of the class itself.
keys_of_classes: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()


def find(*place: Any) -> Any:
    return receiver.find(place)


def imported(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def known_class(key: str) -> Any:
    return tracker._DYNAMIC_CLASS_TRACKER_BY_ID[key]


def namespace(name: str, is_module: bool, attributes: dict[str, Any]) -> ModuleType:
    """Return a module for the globals of functions that the receiver cannot import."""
    module = ModuleType(name)
    if is_module and receiver.has_own_modules:
        module = sys.modules.setdefault(name, module)
    vars(module).update(attributes, __builtins__=builtins)
    return module


def function(bound: tuple[CodeType, ModuleType] | int, *cells: CellType) -> FunctionType:
    """``bound`` may be the number of its definition."""
    code, module = receiver.load(bound) if isinstance(bound, int) else bound
    return FunctionType(code, vars(module), None, None, cells)


def cell(*contents: Any) -> CellType:
    return CellType(*contents)


def fill(target: Any, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        object.__setattr__(target, name, value)


def fill_dispatcher(target: Any, attributes: dict[str, Any]) -> None:
    """Its cache may be the receiver's own, with choices from before a registration."""
    fill(target, attributes)
    target._clear_cache()


def _is_users(kind: type) -> bool:
    return kind in keys_of_classes or user_files.is_users(kind.__module__)


def empty_class(key: str, meta: Any, name: str, bases: tuple[type, ...], body: Any) -> Any:
    """Its attributes follow as variables, like the effects of the user's hooks, which don't run."""
    if (made := tracker._DYNAMIC_CLASS_TRACKER_BY_ID.get(key)) is None:
        hooked = {it for base in bases for it in base.__mro__ if "__init_subclass__" in vars(it)}
        hooks = {it: vars(it)["__init_subclass__"] for it in filter(_is_users, hooked)}
        meta = meta or max(map(type, bases), key=lambda it: len(it.__mro__))
        librarys: Any = next(it for it in meta.__mro__ if not _is_users(it))
        prepared = librarys.__prepare__(name, bases)
        prepared.update(body)
        try:
            for base in hooks:
                places.put(base, "__init_subclass__", ABSENT)
            made = librarys.__new__(meta, name, bases, prepared)
            librarys.__init__(made, name, bases, prepared)
        finally:
            for base, hook in hooks.items():
                places.put(base, "__init_subclass__", hook)
    keys_of_classes[made] = key
    return tracker._lookup_class_or_track(key, made)


_members: weakref.WeakKeyDictionary[type, dict[Any, Any]] = weakref.WeakKeyDictionary()


def enum_member(kind: type[enum.Enum], name: str, value: Any, base: Any, *data: Any) -> Any:
    members, key = _members.setdefault(kind, {}), name or value
    if key not in members:
        members[key] = base.__new__(kind, *data)
        vars(members[key]).update(_name_=name, _value_=value)
    return members[key]


def assign(holder: Any, step: places.Step, value: Any) -> None:
    if isinstance(holder, type) and step == scopes.REGISTERED:
        for kind in value:
            holder.register(kind)  # type: ignore[attr-defined]
    elif isinstance(holder, type) and step == scopes.SUBCLASSES:
        places.put(holder, step, classmethod(functools.partial(_subclasses, holder, value)))
    else:
        places.put(holder, step, value)


def _subclasses(owner: type, listed: list[type], kind: type) -> list[type]:
    """Stands in for ``__subclasses__``, so that it gives the sender's first, in their order."""
    present: list[type] = type.__subclasses__(kind)
    if kind is not owner:
        return present
    sent = {*listed, *keys_of_classes}
    own = (it for it in present if it not in sent and not modules.is_senders(it.__module__))
    return [*listed, *(it for it in own if payloads.has_name(it) or "<locals>" in it.__qualname__)]


def exception(kind: Any, base: Any, *args: Any) -> Any:
    """Its own ``__init__`` may take other arguments than those that it has kept."""
    error = base.__new__(kind, *args)
    base.__init__(error, *args)
    return error


def list_sets(value: Any) -> list[Any]:
    if type(value) is CodeType:
        return [it for constant in value.co_consts for it in list_sets(constant)]
    return [value] if type(value) in (set, frozenset) and len(value) > 1 else []


def order_sets(orders: list[tuple[Any, list[tuple[list[Any], bytes]]]]) -> None:
    for holder, listed in orders:
        for it, (keys, layout) in zip(list_sets(holder), listed, strict=False):
            own = {key: key for key in it}
            if len(own) == len(keys) == len(it) and own.keys() == set(keys):
                _core.lay_out_set(it, [own[key] for key in keys], layout)


_tokens: dict[Any, Any] = {}  # of the first setting of each ContextVar


def context_variable(name: str, *default: Any) -> Any:
    return (
        contextvars.ContextVar(name, default=default[0])
        if default
        else contextvars.ContextVar(name)
    )


def read_context(variable: Any) -> list[Any]:
    return [] if (value := variable.get(ABSENT)) is ABSENT else [value]


def set_in_context(variable: Any, values: list[Any]) -> None:
    if values:
        _tokens.setdefault(variable, variable.set(*values))
    elif variable in _tokens:
        variable.reset(_tokens.pop(variable))


def lock(is_reentrant: bool) -> Any:
    return threading.RLock() if is_reentrant else threading.Lock()


def writable(make: Any, args: tuple[Any, ...]) -> Any:
    return make(*args).copy("K")


def generator(made: Any, state: bytes, use: int | None) -> Any:
    """Without a ``use``, each task that has it will bring one."""
    receiver.note_generator(made, state, use)
    return made


def compiled(kind: Any, states: dict[str, Any]) -> Any:
    return kind._rebuild(**states | {"uuid": str(uuid.uuid4())})


def is_compiled_class(value: Any) -> bool:
    return type(value).__name__ == "JitClassType"


def compiled_class(plain: type, fields: dict[str, Any]) -> Any:
    return importlib.import_module("numba.experimental").jitclass(plain, fields)


def view(base: Any, is_writable: bool, offset: int, *layout: Any) -> Any:
    shape, dtype, strides = layout
    made: Any = np.ndarray(
        shape, dtype, base.reshape(-1, order="A").view(np.uint8), offset, strides
    )
    made.flags.writeable &= is_writable
    return made


def pointer(target: type) -> Any:
    return importlib.import_module("ctypes").POINTER(target)


def set_all(target: Any, attributes: dict[str, Any]) -> None:
    vars(target).update(attributes)


def proxy(key: bytes, make: Any, args: tuple[Any, ...]) -> Any:
    """A proxy of multiprocessing's reaches its manager by the key of its process."""
    importlib.import_module("multiprocessing").current_process().authkey = key
    return make(*args)


def fail(error: BaseException) -> None:
    raise error
