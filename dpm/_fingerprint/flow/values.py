"""What an expression gives where that is not an object which exists now."""

import ast
import builtins
import contextlib
import inspect
from dataclasses import dataclass, field
from types import FrameType, FunctionType
from typing import Any

from dpm._fingerprint.nodes import ABSENT, ATOMS, Slot, cell_identity


class Abstract:
    pass


UNKNOWN = Abstract()
CLOCK = Abstract()  # a time that was measured, or a number computed from one


@dataclass(eq=False)
class Within(Abstract):
    """Some part of an object."""

    holder: Any


@dataclass(eq=False)
class Items(Abstract):
    """A tuple, list or dict that the code makes."""

    items: dict[Any, Any]


@dataclass(eq=False)
class Sweep(Abstract):
    """The variable of a loop over a range."""

    steps: range


@dataclass(eq=False)
class Instance(Abstract):
    """An object of one of the user's classes that the code makes."""

    kind: type


@dataclass(eq=False)
class Super(Abstract):
    """What ``super()`` gives: an object, and the classes in which its methods are looked for."""

    holder: Any
    classes: tuple[type, ...]


@dataclass(eq=False)
class Method(Abstract):
    holder: Any
    name: str
    function: Any = None


@dataclass(eq=False)
class Scope:
    """The variables of one call."""

    filename: str
    globals: dict[str, Any]
    names: dict[str, tuple[Slot, Any]] = field(default_factory=dict)  # each with its present value
    outer: "Scope | None" = None

    @classmethod
    def of_frame(cls, frame: FrameType) -> "Scope":
        code = frame.f_code
        scope, values = cls(code.co_filename, frame.f_globals), frame.f_locals
        if code.co_flags & inspect.CO_OPTIMIZED:
            shared = code.co_cellvars + code.co_freevars
            for name in code.co_varnames + shared:
                holder = cell_identity(code, name) if name in shared else id(frame)
                scope.names[name] = (holder, f".{name}"), values.get(name, ABSENT)
        return scope

    @classmethod
    def of_function(cls, fn: FunctionType) -> "Scope":
        code = fn.__code__
        scope = cls(code.co_filename, fn.__globals__)
        for name, cell in zip(code.co_freevars, fn.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # an empty cell
                scope.names[name] = (cell_identity(code, name), f".{name}"), cell.cell_contents
        return scope

    def within(self, names: set[str]) -> "Scope":
        inner = Scope(self.filename, self.globals, {}, self)
        inner.names = {name: ((inner, f".{name}"), ABSENT) for name in names}
        return inner

    def find(self, name: str) -> tuple[Slot, Any]:
        if name in self.names:
            return self.names[name]
        if self.outer:
            return self.outer.find(name)
        return (id(self.globals), f".{name}"), self.globals.get(
            name, getattr(builtins, name, ABSENT)
        )


@dataclass(eq=False)
class Closure(Abstract):
    """A function, by its source."""

    node: ast.FunctionDef | ast.Lambda
    scope: Scope
    defaults: dict[str, Any]


def is_abstract(value: Any) -> bool:
    return issubclass(type(value), Abstract)


def is_constant(value: Any) -> bool:
    kind = type(value)
    return kind in ATOMS or (kind is tuple and all(map(is_constant, value)))


def is_clock(value: Any) -> bool:
    parts = list(value.items.values()) if type(value) is Items else [value]
    return any(it is CLOCK for it in parts) and all(it is CLOCK or is_constant(it) for it in parts)
