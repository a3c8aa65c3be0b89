"""Finding a ``finally`` that changes declared data.

It runs as the function is left for a resize, but not for a checkpoint or a snapshot between steps.
"""

import ast
import contextlib
import functools
import linecache
from collections.abc import Iterator
from types import FrameType
from typing import Any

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
_CHANGING_METHODS = {"add", "swap"}


def _with_handlers() -> Iterator[FrameType]:
    """Give the frames that may run code as they are left. Python 3.10 does not say which."""
    return (frame for frame in frames.of_user() if getattr(frame.f_code, "co_exceptiontable", True))


def may_run() -> bool:
    return any(_with_handlers())


@functools.lru_cache(maxsize=16)
def _finally_blocks(source: str) -> list[ast.Try]:
    with contextlib.suppress(SyntaxError, ValueError):
        return [
            it for it in ast.walk(ast.parse(source)) if isinstance(it, ast.Try) and it.finalbody
        ]
    return []


def _leads_to_handle(node: ast.expr, variables: dict[str, Any]) -> bool:
    """Whether an expression such as ``self.u.local[0]`` passes through a handle."""
    attributes = []
    while isinstance(node, (ast.Attribute, ast.Subscript)):
        attributes.append(node.attr if isinstance(node, ast.Attribute) else "")
        node = node.value
    value = variables.get(node.id) if isinstance(node, ast.Name) else None
    while attributes and not isinstance(value, _HANDLES):
        value = getattr(value, "__dict__", {}).get(attributes.pop())
    return bool(attributes)


def _changes_data(node: ast.expr, variables: dict[str, Any]) -> bool:
    if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in _CHANGING_METHODS:
        return _leads_to_handle(node.func, variables)
    return isinstance(getattr(node, "ctx", None), ast.Store) and _leads_to_handle(node, variables)


def find_change() -> str | None:
    """Say where a ``finally`` round the running code plainly writes to declared data."""
    for frame in _with_handlers():
        file = frame.f_code.co_filename
        for block in _finally_blocks("".join(linecache.getlines(file))):
            if (
                frame.f_code.co_firstlineno
                <= block.lineno
                <= frame.f_lineno
                < block.finalbody[0].lineno
            ):
                for node in ast.walk(ast.Module(block.finalbody, [])):
                    if isinstance(node, ast.expr) and _changes_data(node, frame.f_locals):
                        return f"`{ast.unparse(node)}` in line {node.lineno} of {file}"
    return None
