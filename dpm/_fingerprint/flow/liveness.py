"""The questions that are put to the user's source."""

import ast
import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

from dpm._fingerprint import sources
from dpm._fingerprint.differences import Difference
from dpm._fingerprint.flow.expressions import assigned_in
from dpm._fingerprint.flow.regions import View
from dpm._fingerprint.flow.statements import Interpreter, blocks_of
from dpm._fingerprint.flow.usage import Line, Usage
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
        each = (it for block in blocks for it in block)
        found = [it for it in each if it.lineno <= line <= (it.end_lineno or 0)]
        if len(found) != 1:  # a line does not tell statements apart that a `;` joins
            return (node.body, way) if way and not found else None
        statement = found[0]
        way.append(statement)
        is_header = isinstance(statement, ast.For) and line <= (statement.iter.end_lineno or 0)
        blocks = [] if is_header else blocks_of(statement)


def _find_standing_receives(graph: Graph, pauses: Sequence[Pause]) -> list[Any]:
    """The buffer of a persistent request is filled by a call that does not name it."""

    def makes_one(names: Iterable[str]) -> bool:
        return any(it[0].isupper() and it.endswith("_init") for it in names if it)

    makers = {fn.__name__ for fn in graph.functions if makes_one(fn.__code__.co_names)}
    interpreter = Interpreter(Usage(graph, [], []))
    for frame, _ in pauses:
        interpreter.scope = Scope.of_frame(frame)
        for node in (it for body in sources.definitions(frame.f_code) for it in ast.walk(body)):
            if isinstance(node, ast.Call):
                name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
                if name in makers or makes_one([name]):
                    interpreter.evaluate(node)
    return interpreter.usage.standing


def _follow(usage: Usage, walk: Callable[[Interpreter], None]) -> dict[Any, Line]:
    """Each pass learns which variables the loop assigns, and the next then takes more branches."""
    for _ in range(_MOST_PASSES):
        usage.restart()
        had_swaps = usage.has_swaps
        walk(Interpreter(usage))
        if not usage.learn() and had_swaps == usage.has_swaps:
            break
    return usage.find_read()


def _read_results(interpreter: Interpreter, graph: Graph, pause: Pause) -> None:
    """The caller of dpm.run can look at what lasts, and a later cell at what this one has set."""
    code = pause.frame.f_code
    if code.co_name != "<module>":
        interpreter.usage.read_nodes(graph.roots())
    elif found := way_to(code, pause.line):
        body, way = found
        for name in assigned_in(*body[: body.index(way[0])]):
            interpreter.use(interpreter.evaluate(ast.Name(name)))


def find_needed(
    graph: Graph,
    differences: list[Difference],
    pauses: Sequence[Pause],
    declared: list[View],
    is_result: bool,
) -> dict[Any, Line]:
    """Return the places of those whose present values the rest of the function depends on.

    ``pauses`` begin with the innermost frame. With ``is_result``, all that lasts is needed too.
    """
    ways = [way_to(pause.frame.f_code, pause.line) for pause in pauses]
    here = pauses[0].frame.f_code.co_filename, pauses[0].line

    def walk(interpreter: Interpreter) -> None:
        usage = interpreter.usage
        usage.standing = list(standing)
        for pause, found in zip(pauses, filter(None, ways), strict=True):
            interpreter.scope, interpreter.exits = Scope.of_frame(pause.frame), []
            usage.line = interpreter.scope.filename, pause.line
            interpreter.resume(*found)
            interpreter.join(usage.written, *(written for written, _ in interpreter.exits))
        if is_result and usage.written is not None:
            usage.line = here
            _read_results(interpreter, graph, pauses[-1])

    if all(ways):
        with contextlib.suppress(RecursionError):
            standing = _find_standing_receives(graph, pauses)
            return _follow(Usage(graph, differences, declared), walk)
    # Without a source to follow, only a variable that is new in the loop is taken as temporary.
    return {it.place: here for it in differences if it.old is not ABSENT}


def find_timers(graph: Graph, differences: list[Difference], fn: Any) -> set[Any]:
    """Return the places in which a function keeps nothing but times."""
    usage = Usage(graph, differences, [])
    _follow(usage, lambda interpreter: interpreter.use(fn))
    return usage.find_timers()
