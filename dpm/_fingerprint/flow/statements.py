"""Following statements, and calls into the user's functions."""

import ast
import functools
import inspect
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from dpm._fingerprint import sources
from dpm._fingerprint.flow import libraries
from dpm._fingerprint.flow.assignments import Assignments
from dpm._fingerprint.flow.expressions import assigned_in
from dpm._fingerprint.flow.usage import Usage, Write, Written
from dpm._fingerprint.flow.values import (
    UNKNOWN,
    Closure,
    Instance,
    Items,
    Method,
    Scope,
    Super,
    Sweep,
    is_abstract,
    is_constant,
)
from dpm._fingerprint.nodes import ABSENT, attributes_of

_DEEPEST_CALL, _MOST_CALLS = 12, 2000
_SWAPPED_STEPS = 3  # after which arrays that change places have each been in every one


@functools.lru_cache(maxsize=1024)
def _locals_of(node: ast.FunctionDef | ast.Lambda) -> tuple[set[str], bool]:
    """Return a function's own variables, and whether it is a generator."""
    parts = list(ast.walk(node))
    names = assigned_in(node) | {it.arg for it in ast.walk(node.args) if isinstance(it, ast.arg)}
    names |= {it.name for it in parts[1:] if isinstance(it, ast.FunctionDef)}
    for statement in node.body if isinstance(node.body, list) else ():
        if not isinstance(statement, ast.FunctionDef):
            outer = (it for it in ast.walk(statement) if isinstance(it, (ast.Global, ast.Nonlocal)))
            names.difference_update(*(it.names for it in outer))
    return names, any(isinstance(it, (ast.Yield, ast.YieldFrom)) for it in parts)


def _closure_of(fn: Any) -> Closure | None:
    """Return the user's function, also from within a library's decorator."""
    while not is_abstract(fn) and callable(fn) and not isinstance(fn, type):
        if type(fn) is FunctionType and sources.is_users_file(fn.__code__.co_filename):
            node = next(iter(sources.definitions(fn.__code__)), None)
            if not isinstance(node, (ast.FunctionDef, ast.Lambda)):
                return None
            last = zip(sources.parameters(node)[::-1], (fn.__defaults__ or ())[::-1], strict=False)
            return Closure(node, Scope.of_function(fn), dict(last) | (fn.__kwdefaults__ or {}))
        own = attributes_of(fn)
        fn = own.get("py_func") or own.get("__wrapped__")
    return fn if type(fn) is Closure else None


def _unbind(fn: Any) -> tuple[Any, list[Any], dict[str, Any]]:
    """Return the function within a method or a partial, and the arguments that it is given."""
    if type(fn) is Method and fn.function is not None:
        return fn.function, [fn.holder], {}
    if type(fn) is MethodType:
        return fn.__func__, [fn.__self__], {}
    if type(fn) is functools.partial:
        inner, args, kwargs = _unbind(fn.func)
        return inner, [*args, *fn.args], kwargs | fn.keywords
    if not is_abstract(fn) and sources.is_users_module(type(fn).__module__) and callable(fn):
        return inspect.getattr_static(type(fn), "__call__"), [fn], {}
    return fn, [], {}


def blocks_of(node: ast.AST) -> list[list[ast.stmt]]:
    holders = [node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())]
    return [getattr(it, name, []) for it in holders for name in ("body", "orelse", "finalbody")]


class Interpreter(Assignments):
    """Each ``_run_`` method follows one kind of statement."""

    def __init__(self, usage: Usage) -> None:
        super().__init__(usage)
        self.exits: list[tuple[Written | None, Any]] = []  # of the present function, with values
        self._breaks: list[Written | None] = []
        self._continues: list[Written | None] = []
        self._under: dict[tuple[Scope, frozenset[str]], Written] = {}  # written under conditions
        self._calling: list[ast.AST] = []
        self._call_count = 0
        self._is_in_paused_statement = False

    # ---- Calls ----

    def _visit_Call(self, node: ast.Call) -> Any:
        fn = self.evaluate(node.func)
        args, is_exact = self.spread(node.args)
        kwargs: dict[str, Any] = {}
        for keyword in node.keywords:
            value = self.evaluate(keyword.value)
            if keyword.arg or type(value) is Items:
                kwargs |= {keyword.arg: value} if keyword.arg else value.items
            else:
                args, is_exact = [*args, value], False
        if fn is super and (own := self._find_super()):
            return own
        if is_exact and not self._is_in_paused_statement:
            return self.call(fn, args, kwargs)
        for value in (*args, *kwargs.values(), *([] if is_exact else [fn])):
            self.use(value)
        return UNKNOWN

    def _find_super(self) -> Any:
        """If the method's class is not found, a call through it counts as reading its object."""
        method = next((it for it in self._calling[::-1] if isinstance(it, ast.FunctionDef)), None)
        for name in sources.parameters(method)[:1] if method else ():
            holder = self.usage.load(*self.scope.find(name))
            classes = (holder.kind if type(holder) is Instance else type(holder)).__mro__
            if (own := self.scope.find("__class__")[1]) in classes[:-1]:
                return Super(holder, classes[classes.index(own) + 1 :])
            self.use(holder)
            self.usage.change(holder, Write.CONSTANT)
        return UNKNOWN

    def may_call(self, fn: Any) -> bool:
        inner, args, kwargs = _unbind(fn)
        if (closure := _closure_of(inner)) is None or not self._has_room_for(closure):
            return False
        if args[:1] and args[0] is fn:  # an object that can be called has its data too
            return False
        self.maybe(lambda: self.use(self._enter(closure, args, kwargs, {})))
        return True

    def _has_room_for(self, closure: Closure) -> bool:
        is_shallow = len(self._calling) < _DEEPEST_CALL and closure.node not in self._calling
        return is_shallow and self._call_count < _MOST_CALLS

    def call(self, fn: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        inner, bound, keywords = _unbind(fn)
        if (closure := _closure_of(inner)) and self._has_room_for(closure):
            return self._enter(closure, bound + args, keywords | kwargs, closure.defaults)
        if isinstance(fn, type) and _closure_of(init := inspect.getattr_static(fn, "__init__")):
            self.call(init, [made := Instance(fn), *args], kwargs)
            return made
        if type(fn) in (BuiltinFunctionType, MethodType) and (holder := fn.__self__) is not None:
            fn = fn if isinstance(holder, ModuleType) else Method(holder, fn.__name__)
        if type(fn) is Method:
            call = libraries.Call(self.usage, self.use, None, fn.name, fn.holder)
        else:
            name = "" if is_abstract(fn) else str(getattr(fn, "__name__", ""))
            call = libraries.Call(self.usage, self.use, fn, name)
        if not is_abstract(inner):  # without its source, any of its globals may be read
            self.usage.read(inner)
            self.usage.read(fn)
        return call.follow(list(args), dict(kwargs))

    def _bind(self, closure: Closure, args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        given, names = closure.node.args, sources.parameters(closure.node)
        named = {*names, *(it.arg for it in given.kwonlyargs)}
        values = dict(zip(names, args, strict=False))
        values |= {name: it for name, it in kwargs.items() if name in named}
        if given.vararg:
            values[given.vararg.arg] = Items(dict(enumerate(args[len(names) :])))
        if given.kwarg:
            values[given.kwarg.arg] = Items({n: it for n, it in kwargs.items() if n not in named})
        return values

    def _enter(
        self, closure: Closure, args: list[Any], kwargs: dict[str, Any], defaults: dict[str, Any]
    ) -> Any:
        usage, node = self.usage, closure.node
        names, is_generator = _locals_of(node)
        outer = self.scope, self.exits, usage.line
        self.scope, self.exits = closure.scope.within(names), []
        self._calling.append(node)
        self._call_count += 1
        for name, value in (defaults | self._bind(closure, args, kwargs)).items():
            usage.store(self.scope.find(name)[0], value)
        for name in closure.defaults.keys() - defaults.keys():
            self.lose(closure.defaults[name])
        first_write = len(usage.writes)
        body: list[Any] = node.body if isinstance(node.body, list) else [ast.Return(node.body)]
        if is_generator:
            self.maybe(lambda: self.block(body))
        else:
            self.block(body)
        self._count_as_timing(first_write, node)
        exits = [
            (at, value) for at, value in [*self.exits, (usage.written, None)] if at is not None
        ]
        for written, _ in exits if not any(type(it) is Closure for _, it in exits) else ():
            for slot, _ in self.scope.names.values():
                written.pop(slot, None)
        self._calling.pop()
        self.scope, self.exits, usage.line = outer
        self.join(*(written for written, _ in exits))
        if len({id(value) for _, value in exits}) == 1 and not is_generator:
            return exits[0][1]
        for _, value in exits:
            self.lose(value)
        return UNKNOWN

    def _count_as_timing(self, first: int, node: ast.AST) -> None:
        """A function that does nothing but add up times and count them is a timer's."""
        own = self.usage.writes[first:]
        kinds = {
            kind for place, kind, _ in own if not (type(place) is tuple and place[0] is self.scope)
        }
        if kinds - {Write.CONSTANT} == {Write.CLOCK, Write.COUNT}:
            self.usage.writes[first:] = [
                (place, Write.CLOCK if kind is Write.COUNT else kind, line)
                for place, kind, line in own
            ]

    # ---- Statements ----

    def block(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            if self.usage.written is None:
                return
            self.usage.line = self.scope.filename, getattr(statement, "lineno", self.usage.line[1])
            getattr(self, f"_run_{type(statement).__name__}", self._run_any)(statement)

    def _run_any(self, node: ast.stmt) -> None:
        for part in ast.iter_child_nodes(node):
            if isinstance(part, ast.expr):
                self.use(self.evaluate(part))
        for block in filter(None, blocks_of(node)):
            self.maybe(functools.partial(self.block, block))

    def _run_Expr(self, node: ast.Expr) -> None:
        self.evaluate(node.value)

    def _run_Assign(self, node: ast.Assign) -> None:
        value = self.evaluate(node.value)
        for target in node.targets:
            self.assign(target, value)

    def _run_AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value:
            self.assign(node.target, self.evaluate(node.value))

    def _run_AugAssign(self, node: ast.AugAssign) -> None:
        self.update(node.target, self.evaluate(node.value))

    def _run_Delete(self, node: ast.Delete) -> None:
        for target in node.targets:
            self.assign(target, UNKNOWN)

    def _run_FunctionDef(self, node: ast.FunctionDef) -> None:
        self.usage.store(self.scope.find(node.name)[0], self._visit_Lambda(node))

    def _run_Import(self, node: ast.Import | ast.ImportFrom) -> None:
        for name in (it.asname or it.name.partition(".")[0] for it in node.names):
            slot, present = self.scope.find(name)
            self.usage.store(slot, UNKNOWN if present is ABSENT else present)

    _run_ImportFrom = _run_Import

    def _run_Return(self, node: ast.Return) -> None:
        value = self.evaluate(node.value)
        if not self._calling:
            self.use(value)
        self.exits.append((self.usage.written, value))
        self.usage.written = None

    def _run_Raise(self, node: ast.Raise) -> None:
        self.usage.written = None

    def _run_Break(self, node: ast.Break) -> None:
        self._breaks.append(self.usage.written)
        self.usage.written = None

    def _run_Continue(self, node: ast.Continue) -> None:
        self._continues.append(self.usage.written)
        self.usage.written = None

    def _run_If(self, node: ast.If) -> None:
        usage = self.usage
        if (truth := self.truth(node.test)) is not None:
            self.block(node.body if truth else node.orelse)
            return
        # A step may compute something under a condition, and use it under the same one.
        test = node.test
        terms = test.values if isinstance(test, ast.BoolOp) and type(test.op) is ast.And else [test]
        before, condition = usage.fork(), (self.scope, frozenset(map(ast.dump, terms)))
        for (scope, earlier), written in self._under.items():
            if scope is self.scope and earlier <= condition[1]:
                usage.written = written | (usage.written or {})
        self.block(node.body)
        taken, usage.written = usage.written, before
        self._under[condition] = dict(taken or {})
        self.block(node.orelse)
        self.join(taken, usage.written)

    def _run_Match(self, node: ast.Match) -> None:
        self.use(self.evaluate(node.subject))
        before, last = self.usage.fork(), node.cases[-1]
        is_complete = isinstance(last.pattern, ast.MatchAs) and not (
            last.pattern.pattern or last.guard
        )
        ends = [] if is_complete else [before]
        for case in node.cases:
            self.usage.written = dict(before or {})
            for part in ast.walk(case.pattern):
                if isinstance(part, ast.MatchValue):
                    self.use(self.evaluate(part.value))
                elif name := getattr(part, "name", None):
                    self.assign(ast.Name(name), UNKNOWN)
            self.use(self.evaluate(case.guard))
            self.block(case.body)
            ends.append(self.usage.written)
        self.join(*ends)

    def _run_With(self, node: ast.With, first: Callable[[], None] | None = None) -> None:
        managers = []
        for item in node.items if first is None else ():
            managers.append(manager := self.evaluate(item.context_expr))
            value = self.call(self.attribute(manager, "__enter__"), [], {})
            if item.optional_vars:
                self.assign(item.optional_vars, value)
        first() if first else self.block(node.body)
        for manager in reversed(managers):
            self.call(self.attribute(manager, "__exit__"), [None] * 3, {})

    def _run_Try(self, node: ast.Try, first: Callable[[], None] | None = None) -> None:
        usage, before = self.usage, self.usage.fork()
        first() if first else self.block(node.body)
        self.block(node.orelse)
        ends = [usage.written]
        for handler in node.handlers:
            usage.written = dict(before or {})
            self.block(handler.body)
            ends.append(usage.written)
        self.join(*ends)
        if usage.written is None and self.exits:  # it runs after a `return` too
            usage.written = dict(self.exits[-1][0] or {})
            self.block(node.finalbody)
            usage.written = None
        self.block(node.finalbody)

    _run_TryStar = _run_Try

    # ---- Loops ----

    def _pass(self, body: Callable[[], None]) -> None:
        outer, self._continues = self._continues, []
        body()
        self.join(self.usage.written, *self._continues)
        self._continues = outer

    def _forget_numbers(self, node: ast.stmt) -> None:
        """One pass stands for all, so it must not rely on the values that the first one has."""
        written = self.usage.written or {}
        for slot, _ in map(self.scope.find, assigned_in(node)):
            if slot in written and (is_constant(written[slot]) or type(written[slot]) is Sweep):
                written[slot] = UNKNOWN

    def _loop(
        self, node: ast.For | ast.While, first: Callable[[], None] | None = None, passes: int = 0
    ) -> None:
        """``first`` is the rest of a pass that is under way. ``passes`` are sure to come."""
        outer, self._breaks = self._breaks, []
        if first:
            self._pass(first)
        self._forget_numbers(node)
        is_endless, element, elements = False, UNKNOWN, None
        if isinstance(node, ast.While):
            is_endless = self.truth(node.test) is True
            passes = int(is_endless)
        elif not passes and not first:
            iterable, elements = self.list_elements(node.iter)
            element = UNKNOWN if elements else self.element_of(iterable)
            is_counted = getattr(getattr(node.iter, "func", None), "id", "") == "range"
            is_listed = type(iterable) in (range, tuple, list, Items)
            passes = int(bool(getattr(iterable, "items", iterable)) if is_listed else is_counted)
        elif isinstance(node.iter, ast.Name):
            self.use(self.evaluate(node.iter))

        def body() -> None:
            if isinstance(node, ast.For):
                self.assign(node.target, element)
            self.block(node.body)

        for element in elements or [element] * passes:  # noqa: B007, B020 (the body reads it)
            if self.usage.written is not None:
                self._pass(body)
        if not (passes or elements) and self.usage.written is not None:
            self.maybe(lambda: self._pass(body))
        if is_endless:
            self.usage.written = None
        breaks, self._breaks = self._breaks, outer
        self.block(node.orelse)
        self.join(self.usage.written, *breaks)

    _run_For = _run_While = _loop

    # ---- Going on from a pause ----

    def _resume_statement(self, node: ast.stmt) -> None:
        if isinstance(node, ast.For):
            self._loop(node, passes=_SWAPPED_STEPS if self.usage.has_swaps else 1)
            return
        # The call that is under way has been followed already, in its own frame.
        self._is_in_paused_statement = not any(blocks_of(node))
        self.block([node])
        self._is_in_paused_statement = False

    def resume(self, block: list[ast.stmt], way: list[ast.stmt]) -> None:
        """Follow a block from the last of those statements, each of which holds the next."""
        node, *inner = way
        if not inner:
            self._resume_statement(node)
        else:
            within = next(it for it in blocks_of(node) if inner[0] in it)
            rest = functools.partial(self.resume, within, inner)
            is_compound = isinstance(node, (ast.For, ast.While, ast.With, ast.Try))
            if is_compound and within is getattr(node, "body", None):
                getattr(self, f"_run_{type(node).__name__}")(node, rest)
            else:
                rest()
        self.block(block[block.index(node) + 1 :])
