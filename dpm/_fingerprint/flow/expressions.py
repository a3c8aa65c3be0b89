"""Following expressions."""

import ast
import contextlib
import inspect
import operator
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from dpm._fingerprint.declared import memory_of
from dpm._fingerprint.flow.usage import Usage, Write
from dpm._fingerprint.flow.values import (
    CLOCK,
    UNKNOWN,
    Closure,
    Instance,
    Items,
    Method,
    Scope,
    Super,
    Sweep,
    Within,
    is_abstract,
    is_clock,
    is_constant,
)
from dpm._fingerprint.nodes import ABSENT, Slot, attributes_of

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
}
_MOST_ELEMENTS, _MOST_FOLLOWED = 27, 300  # that are followed one by one: of a loop, and of all
# By package, the properties that give an object's layout and read none of its data.
_LAYOUT = {
    "numpy": {"shape", "size", "ndim", "dtype", "nbytes", "T", "real", "imag"},
    "mpi4py": {"rank", "size"},
    "dpm": {"rank", "size", "comm", "start", "stop", "shape", "box"},
}


def _basic_index(index: Any) -> tuple[Any, ...] | None:
    """Return an index that gives a view, if this is one."""
    parts = [*index.items.values()] if type(index) is Items else index
    parts = list(parts) if type(parts) in (tuple, list) and type(index) is not list else [index]
    for place, part in enumerate(parts):
        if type(part) is Sweep and part.steps and min(part.steps[0], part.steps[-1]) >= 0:
            first, last = sorted((part.steps[0], part.steps[-1]))
            parts[place] = slice(first, last + 1, abs(part.steps.step))
        elif not (type(part) in (int, slice, str) or part is None or part is ...):
            return None
    return tuple(parts)


def view_of(array: Any, index: Any) -> Any:
    if (parts := _basic_index(index)) is not None:
        with contextlib.suppress(IndexError, TypeError, ValueError):
            return array[index if type(index) is str else parts if ... in parts else (*parts, ...)]
    return None


def item_slot(holder: Any, index: Any) -> tuple[Slot, Any] | None:
    if isinstance(holder, dict) and is_constant(index):
        return (id(holder), (index,)), dict.get(holder, index, ABSENT)
    is_sequence = type(holder) in (list, tuple) and type(index) is int
    if is_sequence and -len(holder) <= index < len(holder):
        return (id(holder), (index % len(holder),)), holder[index]
    return None


def assigned_in(*nodes: ast.AST) -> set[str]:
    found = (it for node in nodes for it in ast.walk(node))
    return {it.id for it in found if isinstance(it, ast.Name) and not isinstance(it.ctx, ast.Load)}


class Expressions:
    """Each ``_visit_`` method gives the value of one kind of node."""

    def __init__(self, usage: Usage) -> None:
        self.usage = usage
        self.scope = Scope("", {})
        self._using: set[int] = set()
        self._elements_left = _MOST_FOLLOWED

    def call(self, fn: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def may_call(self, fn: Any) -> bool:
        """Follow a function that a library may call. Returns False if it has no source."""
        raise NotImplementedError

    def assign(self, target: ast.expr, value: Any) -> None:
        raise NotImplementedError

    def maybe(self, follow: Callable[[], Any]) -> None:
        """Follow code that may not run."""
        before = self.usage.fork()
        follow()
        self.join(before, self.usage.written)

    def join(self, *branches: Any) -> None:
        for value in self.usage.join(*branches):
            self.lose(value)

    def lose(self, value: Any) -> None:
        """From here on the value may be read or written under a name that is not followed."""
        self.use(value)
        if memory_of(value) is not None:
            self.usage.change(value, Write.OTHER)

    def use(self, value: Any) -> None:
        """All of the value may be read."""
        if is_constant(value) or id(value) in self._using:
            return
        self._using.add(id(value))
        if type(value) is Items:
            for item in value.items.values():
                self.use(item)
        elif type(value) is Instance:
            for (holder, _), part in list((self.usage.written or {}).items()):
                if holder == id(value):
                    self.use(part)
        elif self.may_call(value):
            pass
        elif type(value) is Method:
            self.use(value.holder)
        elif not is_abstract(value):
            self.usage.read(value)
        self._using.discard(id(value))

    def evaluate(self, node: ast.AST | None) -> Any:
        if node is None:
            return None
        if visit := getattr(self, f"_visit_{type(node).__name__}", None):
            return visit(node)
        parts = [self.evaluate(it) for it in ast.iter_child_nodes(node)]
        for part in parts:
            self.use(part)
        return UNKNOWN

    def truth(self, node: ast.expr) -> bool | None:
        """Return None unless the condition is the same in every step."""
        self.use(value := self.evaluate(node))
        return bool(value) if is_constant(value) else None

    # ---- Names, attributes and items ----

    def _visit_Constant(self, node: ast.Constant) -> Any:
        return node.value

    def _visit_Name(self, node: ast.Name) -> Any:
        return self.usage.load(*self.scope.find(node.id))

    def _visit_Attribute(self, node: ast.Attribute) -> Any:
        return self.attribute(self.evaluate(node.value), node.attr)

    def _class_attribute(self, holder: Any, kind: type, name: str, classes: Any = None) -> Any:
        home = next((base for base in classes or kind.__mro__ if name in vars(base)), None)
        if home is None:
            self.use(holder)
            return Method(holder, name)
        found = self.usage.load((id(home), f".{name}"), vars(home)[name])
        if isinstance(found, property):
            return self.call(Method(holder, name, found.fget), [], {})
        if isinstance(found, (staticmethod, classmethod)):
            is_static = isinstance(found, staticmethod)
            return found.__func__ if is_static else Method(kind, name, found.__func__)
        if holder is kind and isinstance(found, FunctionType):
            return found
        is_method = not is_abstract(found) and hasattr(type(found), "__get__")
        return Method(holder, name, found) if is_method else found

    def attribute(self, holder: Any, name: str) -> Any:
        kind, slot = type(holder), (id(holder), f".{name}")
        if isinstance(holder, ModuleType):
            variables = vars(holder)
            return self.usage.load((id(variables), f".{name}"), variables.get(name, ABSENT))
        if slot in (self.usage.written or ()):
            return self.usage.load(slot, ABSENT)
        if kind is Super:
            return self._class_attribute(holder.holder, holder.classes[0], name, holder.classes)
        if kind is Instance:
            return self._class_attribute(holder, holder.kind, name)
        if holder is CLOCK:
            return CLOCK
        if is_abstract(holder) or is_constant(holder):
            return Method(holder, name)
        package = "numpy" if isinstance(holder, np.ndarray) else str(kind.__module__)
        if name in _LAYOUT.get(package.partition(".")[0], ()) and hasattr(kind, name):
            with contextlib.suppress(Exception):
                return getattr(holder, name)
        if isinstance(holder, type):
            return self._class_attribute(holder, holder, name)
        own = attributes_of(holder)
        if name in own or inspect.getattr_static(kind, name, ABSENT) is ABSENT:
            value = self.usage.load(slot, own.get(name, ABSENT))
            if name in own:
                return value
        return self._class_attribute(holder, kind, name)

    def _visit_Slice(self, node: ast.Slice) -> Any:
        ends = [self.evaluate(it) for it in (node.lower, node.upper, node.step)]
        if is_constant(tuple(ends)):
            return slice(*ends)
        self.use(Items(dict(enumerate(ends))))
        return UNKNOWN

    def _visit_Subscript(self, node: ast.Subscript) -> Any:
        return self.item(self.evaluate(node.value), self.evaluate(node.slice))

    def item(self, holder: Any, index: Any) -> Any:
        self.use(index)
        if type(holder) is Items and is_constant(index) and index in holder.items:
            return holder.items[index]
        if (array := memory_of(holder)) is not None and (view := view_of(array, index)) is not None:
            if view.ndim and not any(type(it) is Sweep for it in self._parts_of(index)):
                return view
            self.use(view)  # a number is a copy
            return Within(view)
        if found := item_slot(holder, index):
            value = self.usage.load(*found)
            return Within(holder) if found[1] is ABSENT and value is UNKNOWN else value
        self.use(holder)
        return holder if type(holder) is Within or holder is CLOCK else Within(holder)

    @staticmethod
    def _parts_of(value: Any) -> list[Any]:
        return [*value.items.values()] if type(value) is Items else [value]

    # ---- Values that the code makes ----

    def spread(self, nodes: list[ast.expr]) -> tuple[list[Any], bool]:
        """Return the values, with any `*` unpacked, and whether their places are known."""
        values, is_exact = list[Any](), True
        for node in nodes:
            value = self.evaluate(node.value if isinstance(node, ast.Starred) else node)
            is_spread = isinstance(node, ast.Starred)
            is_exact &= not is_spread or type(value) in (Items, tuple)
            values += (
                list(value)
                if is_spread and type(value) is tuple
                else (self._parts_of(value) if is_spread else [value])
            )
        return values, is_exact

    def _visit_Tuple(self, node: ast.Tuple | ast.List) -> Any:
        values, is_exact = self.spread(node.elts)
        if isinstance(node, ast.Tuple) and is_exact and is_constant(tuple(values)):
            return tuple(values)
        if is_exact:
            return Items(dict(enumerate(values)))
        self.lose(Items(dict(enumerate(values))))
        return UNKNOWN

    _visit_List = _visit_Tuple

    def _operate(self, op: ast.AST, *operands: Any) -> Any:
        is_identity = isinstance(op, (ast.Is, ast.IsNot)) and operands[-1] is None
        if (is_identity and not is_abstract(operands[0])) or is_constant(operands):
            with contextlib.suppress(Exception):
                return _OPERATORS[type(op)](*operands)
        first, last = operands[0], operands[-1]
        if type(first) is Sweep and type(last) is int and isinstance(op, (ast.Add, ast.Sub)):
            steps, by = first.steps, _OPERATORS[type(op)](0, last)
            return Sweep(range(steps.start + by, steps.stop + by, steps.step))
        for operand in operands:
            self.use(operand)
        is_arithmetic = isinstance(op, (ast.operator, ast.unaryop))
        return CLOCK if is_arithmetic and any(map(is_clock, operands)) else UNKNOWN

    def _visit_BinOp(self, node: ast.BinOp) -> Any:
        return self._operate(node.op, self.evaluate(node.left), self.evaluate(node.right))

    def _visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        return self._operate(node.op, self.evaluate(node.operand))

    def _visit_Compare(self, node: ast.Compare) -> Any:
        values = [self.evaluate(it) for it in (node.left, *node.comparators)]
        pairs = zip(node.ops, values, values[1:], strict=False)
        results = tuple(self._operate(op, left, right) for op, left, right in pairs)
        return all(results) if is_constant(results) else UNKNOWN

    def _visit_BoolOp(self, node: ast.BoolOp) -> Any:
        for place, operand in enumerate(node.values):
            value = self.evaluate(operand)
            if operand is node.values[-1]:
                return value
            if not is_constant(value):
                self.lose(value)
                rest = ast.BoolOp(node.op, node.values[place + 1 :])
                self.maybe(lambda rest=rest: self.lose(self.evaluate(rest)))  # type: ignore[misc]
                return UNKNOWN
            if bool(value) == isinstance(node.op, ast.Or):
                return value
        return UNKNOWN

    def _visit_IfExp(self, node: ast.IfExp) -> Any:
        if (truth := self.truth(node.test)) is not None:
            return self.evaluate(node.body if truth else node.orelse)
        values = list[Any]()
        for branch in node.body, node.orelse:
            self.maybe(lambda it=branch: values.append(self.evaluate(it)))  # type: ignore[misc]
            self.lose(values[-1])
        return CLOCK if is_clock(Items(dict(enumerate(values)))) else UNKNOWN

    def _visit_NamedExpr(self, node: ast.NamedExpr) -> Any:
        self.assign(node.target, value := self.evaluate(node.value))
        return value

    def _visit_Lambda(self, node: ast.Lambda | ast.FunctionDef) -> Any:
        given = node.args
        names = [it.arg for it in (*given.posonlyargs, *given.args)][::-1]
        defaults = [*zip(names, given.defaults[::-1], strict=False)]
        defaults += zip((it.arg for it in given.kwonlyargs), given.kw_defaults, strict=True)  # type: ignore[arg-type]
        return Closure(node, self.scope, {name: self.evaluate(it) for name, it in defaults})

    def element_of(self, iterable: Any) -> Any:
        if type(iterable) is range:
            return Sweep(iterable)
        self.use(iterable)
        self.usage.change(iterable, Write.CONSTANT) if hasattr(iterable, "__next__") else None
        return Within(iterable)

    def list_elements(self, node: ast.expr) -> tuple[Any, list[Any] | None]:
        """Evaluate what a loop goes over. If that has only a few elements, return those too."""
        name = getattr(getattr(node, "func", None), "attr", None)
        name = name or getattr(getattr(node, "func", None), "id", None)
        if isinstance(node, ast.Call) and name in ("zip", "enumerate") and node.args:
            wholes, parts = zip(*map(self.list_elements, node.args), strict=True)
            if None in parts or (name == "enumerate" and node.keywords):
                self.lose(Items(dict(enumerate(wholes))))
                return Within(Items(dict(enumerate(wholes)))), None
            rows = enumerate(parts[0] or ()) if name == "enumerate" else zip(*parts, strict=False)
            return UNKNOWN, [Items(dict(enumerate(row))) for row in rows]
        is_view = isinstance(node, ast.Call) and name in ("keys", "values", "items")
        whole = self.evaluate(node.func.value if is_view else node)  # type: ignore[attr-defined]
        kind, is_dict = type(whole), isinstance(whole, dict)
        if is_view and not is_dict:
            return self.call(self.attribute(whole, str(name)), [], {}), None
        held = whole.items if kind is Items else whole
        is_listed = is_dict or kind in (range, list, tuple, Items)
        if not is_listed or not 0 < len(held) <= min(_MOST_ELEMENTS, self._elements_left):
            return whole, None
        if is_dict and not is_constant(tuple(whole)):
            return whole, None
        self._elements_left -= len(held)
        keys = [*held] if is_dict or kind is Items else [*range(len(held))]
        self.usage.load((id(whole), "length"), ABSENT)
        if kind is range or (is_dict and name not in ("values", "items")):
            return whole, [*whole]
        values = [self.item(whole, key) for key in keys]
        pairs = (Items({0: key, 1: it}) for key, it in zip(keys, values, strict=True))
        return whole, [*pairs] if is_view and name == "items" else values

    def _visit_ListComp(self, node: Any) -> Any:
        def follow_each(elements: list[Any]) -> None:
            for element in elements:
                self.assign(first.target, element)
                self.use(self.evaluate(node.elt))

        def follow() -> None:
            for loop in node.generators:
                iterable = whole if loop is first else self.evaluate(loop.iter)
                self.assign(loop.target, self.element_of(iterable))
                for condition in loop.ifs:
                    self.truth(condition)
            for name in "elt", "key", "value":
                self.use(self.evaluate(getattr(node, name, None)))

        outer, (first, *others) = self.scope, node.generators
        is_plain = isinstance(node, ast.ListComp) and not (others or first.ifs)
        whole, elements = (
            self.list_elements(first.iter) if is_plain else (self.evaluate(first.iter), None)
        )
        self.scope = outer.within(assigned_in(*(loop.target for loop in node.generators)))
        self.maybe(follow) if elements is None else follow_each(elements)
        self.scope = outer
        return UNKNOWN

    _visit_SetComp = _visit_DictComp = _visit_GeneratorExp = _visit_ListComp
