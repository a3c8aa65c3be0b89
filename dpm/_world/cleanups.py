"""Finding a ``finally`` that changes declared data.

It runs as the function is left for a resize, but not for a checkpoint or a snapshot between steps.
"""

import ast
import contextlib
import functools
import inspect
import linecache
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from dpm._base import user_files
from dpm._data.kinds.array.handle import Array
from dpm._data.kinds.rows.handle import Rows
from dpm._data.kinds.state import State
from dpm._data.kinds.tally import Tally
from dpm._world import frames

ADVICE = (
    "That code does not run for the checkpoints and snapshots between steps, so a run that goes on "
    "from one would be wrong. Use world.array(..., buffer=), world.keep or world.before_save"
)
_HANDLES = (Array, Rows, State, Tally)
_CHANGING_METHODS = {"add", "swap", "fill", "append", "extend", "update"}
_DEEPEST_CALL = 2


def _with_handlers() -> Iterator[FrameType]:
    """Give the frames that may run code as they are left. Python 3.10 does not say which."""
    return (frame for frame in frames.of_user() if getattr(frame.f_code, "co_exceptiontable", True))


def may_run() -> bool:
    return any(_with_handlers())


@functools.lru_cache(maxsize=16)
def _parse(source: str) -> list[ast.AST]:
    with contextlib.suppress(SyntaxError, ValueError):
        return list(ast.walk(ast.parse(source)))
    return []


def _nodes_of(code: CodeType) -> list[ast.AST]:
    return _parse("".join(linecache.getlines(code.co_filename)))


def _follow(node: ast.expr, variables: dict[str, Any]) -> tuple[Any, bool]:
    """Evaluate such as ``self.u.local[0]`` as far as a handle, and say whether more follows."""
    attributes = []
    while isinstance(node, (ast.Attribute, ast.Subscript)):
        attributes.append(node.attr if isinstance(node, ast.Attribute) else "")
        node = node.value
    value = variables.get(node.id) if isinstance(node, ast.Name) else None
    while attributes and not isinstance(value, _HANDLES):
        holder, value = value, inspect.getattr_static(value, attributes.pop(), None)
        if isinstance(value, FunctionType) and not isinstance(holder, (ModuleType, type(None))):
            value = MethodType(value, holder)
    return value, bool(attributes)


def _written_by(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.Call):
        name = getattr(node.func, "attr", getattr(node.func, "id", ""))
        written = [keyword.value for keyword in node.keywords if keyword.arg == "out"]
        return written + [node.func] * (name in _CHANGING_METHODS) + node.args[: name == "copyto"]
    if isinstance(node, (ast.Attribute, ast.Subscript)) and isinstance(node.ctx, ast.Store):
        return [node]
    return []


def _find_in(
    body: list[ast.stmt], code: CodeType, variables: dict[str, Any], depth: int
) -> str | None:
    for node in ast.walk(ast.Module(body, [])):
        for target in _written_by(node):
            if _follow(target, variables)[1]:
                return f"`{ast.unparse(target)}` in line {target.lineno} of {code.co_filename}"
        if (
            isinstance(node, ast.Call)
            and depth
            and (found := _find_in_call(node, variables, depth))
        ):
            return found
    return None


def _find_in_call(call: ast.Call, variables: dict[str, Any], depth: int) -> str | None:
    fn, values = _follow(call.func, variables)[0], [_follow(arg, variables) for arg in call.args]
    args = [None if is_part else value for value, is_part in values]
    if isinstance(fn, MethodType):
        args.insert(0, fn.__self__)
        fn = fn.__func__
    if not isinstance(fn, FunctionType) or not user_files.is_users(fn.__module__):
        return None
    code, own = fn.__code__, dict(fn.__globals__)
    for name, cell in zip(code.co_freevars, fn.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # an empty cell
            own[name] = cell.cell_contents
    own |= zip(code.co_varnames, args, strict=False)
    for node in _nodes_of(code):
        if isinstance(node, ast.FunctionDef) and node.lineno == code.co_firstlineno:
            return _find_in(node.body, code, own, depth - 1)
    return None


def find_change() -> str | None:
    """Say where a ``finally`` round the running code plainly writes to declared data."""
    for frame in _with_handlers():
        code, variables = frame.f_code, {**frame.f_globals, **frame.f_locals}
        for block in _nodes_of(code):
            if not (isinstance(block, ast.Try) and (last := block.finalbody)):
                continue
            is_open = code.co_firstlineno <= block.lineno <= frame.f_lineno < last[0].lineno
            if is_open and (found := _find_in(last, code, variables, _DEEPEST_CALL)):
                return found
    return None
