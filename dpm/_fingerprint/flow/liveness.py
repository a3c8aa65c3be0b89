"""The questions that are put to the user's source."""

import ast
import functools
from collections.abc import Callable, Iterable, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

from dpm._fingerprint import sources
from dpm._fingerprint.differences import Difference
from dpm._fingerprint.flow.regions import View
from dpm._fingerprint.flow.statements import Interpreter, blocks_of
from dpm._fingerprint.flow.usage import Line, Usage, Write
from dpm._fingerprint.flow.values import Scope
from dpm._fingerprint.graph import Graph
from dpm._fingerprint.nodes import ABSENT

_MOST_PASSES = 5


class Pause(NamedTuple):
    """A frame, and the line at which it waits for a loop's next step."""

    frame: FrameType
    line: int


@functools.lru_cache(maxsize=256)
def way_to(code: CodeType, line: int) -> tuple[list[ast.stmt], list[ast.stmt]] | None:
    """Return the code's body, and the statements round that line, from the outside in."""
    node = next(iter(sources.definitions(code)), None)
    if node is None:
        return None
    if isinstance(node, ast.Lambda):
        only: list[ast.stmt] = [ast.copy_location(ast.Return(node.body), node)]
        return only, only
    way, blocks = list[ast.stmt](), [node.body]
    while True:
        found = (
            it for block in blocks for it in block if it.lineno <= line <= (it.end_lineno or 0)
        )
        if (statement := next(found, None)) is None:
            return (node.body, way) if way else None
        way.append(statement)
        is_header = isinstance(statement, ast.For) and line <= (statement.iter.end_lineno or 0)
        blocks = [] if is_header else blocks_of(statement)


def _note_standing_receives(interpreter: Interpreter, body: list[ast.stmt]) -> None:
    """The buffer of a persistent receive is filled by a call that does not name it."""
    for node in ast.walk(ast.Module(body, [])):
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "Recv_init":
            for buffer in node.args[:1]:
                first = buffer.elts[0] if isinstance(buffer, (ast.List, ast.Tuple)) else buffer
                interpreter.usage.overwrite(interpreter.evaluate(first), Write.OTHER)


def _follow(usage: Usage, walk: Callable[[Interpreter], None]) -> dict[Any, Line]:
    """Each pass learns which variables the loop assigns, and the next then takes more branches."""
    for _ in range(_MOST_PASSES):
        usage.restart()
        had_swaps = usage.has_swaps
        walk(Interpreter(usage))
        if not usage.learn() and had_swaps == usage.has_swaps:
            break
    return usage.find_read()


def find_needed(
    graph: Graph, differences: list[Difference], pauses: Sequence[Pause], declared: list[View]
) -> dict[Any, Line]:
    """Return the places of those whose present values the rest of the function depends on.

    ``pauses`` begin with the innermost frame.
    """
    ways = [way_to(pause.frame.f_code, pause.line) for pause in pauses]
    if not all(ways):  # without a source, only a variable that is new in the loop is temporary
        line = pauses[0].frame.f_code.co_filename, pauses[0].line
        return {it.place: line for it in differences if it.is_lasting or it.old is not ABSENT}

    def walk(interpreter: Interpreter) -> None:
        usage = interpreter.usage
        for pause, found in zip(pauses, filter(None, ways), strict=True):
            interpreter.scope, interpreter.exits = Scope.of_frame(pause.frame), []
            usage.line = interpreter.scope.filename, pause.line
            _note_standing_receives(interpreter, found[0])
            interpreter.resume(*found)
            interpreter.join(usage.written, *(written for written, _ in interpreter.exits))
        if usage.written is not None and pauses[-1].frame.f_code.co_name != "<module>":
            usage.line = pauses[0].frame.f_code.co_filename, pauses[0].line
            usage.read_nodes(graph.roots())  # the caller of dpm.run can look at these

    return _follow(Usage(graph, differences, declared), walk)


def find_read_by(graph: Graph, differences: list[Difference], functions: Iterable[Any]) -> set[Any]:
    """Return the places of those that the functions may read."""

    def walk(interpreter: Interpreter) -> None:
        for fn in functions:
            interpreter.use(fn)

    return set(_follow(Usage(graph, differences, []), walk))
