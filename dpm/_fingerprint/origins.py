"""Variables that the script has taken from its launch or from the clock, by their assignments."""

import ast
import functools
import itertools
import re
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from dpm._fingerprint import sources
from dpm._fingerprint.flow.libraries import CLOCKS
from dpm._fingerprint.graph import Graph

RANK, SIZE, FROM_RANK, CLOCK, COMM_WORLD = "rank", "size", "from the rank", "clock", "COMM_WORLD"
_SHARING_CALLS = {"bcast", "allreduce", "allgather"}
_STEERING = {"resize", "grow", "shrink", "request_resize", "array"}
_USUAL_SIZES = re.compile(r"(mpi|comm|world)?_?size|n(um)?_?(proc|rank|pe|task)s?", re.IGNORECASE)
_FUNCTIONS = ast.FunctionDef, ast.Lambda


class Origin(NamedTuple):
    kind: str
    name: str
    filename: str
    line: int


def _statements(scope: ast.AST) -> Iterator[ast.AST]:
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, ast.stmt) and not isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node
            yield from _statements(node)


def pairs(target: ast.expr, value: ast.expr) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Give each target of an assignment, with the expression that its value comes from."""
    if not isinstance(target, ast.Tuple):
        yield target, value
        return
    values = value.elts if isinstance(value, ast.Tuple) else []
    for place, part in enumerate(target.elts):
        yield from pairs(part, values[place] if len(values) == len(target.elts) else value)


def _classify(node: ast.AST, known: dict[str, Origin]) -> str | None:
    match node:
        case ast.Name(name):
            return known[name].kind if name in known else None
        case ast.Attribute(_, "COMM_WORLD"):
            return COMM_WORLD
        case ast.Call(ast.Attribute(_, "Get_rank" | "Get_size" as method)):
            return method.removeprefix("Get_")
        case ast.Attribute(holder, "rank" | "size" as which):
            if _classify(holder, known) == COMM_WORLD:
                return which
        case ast.Call(ast.Attribute(_, name) | ast.Name(name)) if name in CLOCKS:
            return CLOCK
        case ast.BinOp(start, ast.Add(), _) if _classify(start, known) == CLOCK:  # a deadline
            return CLOCK
        case ast.Call(ast.Attribute(_, name)) if name in _SHARING_CALLS:
            return None
    parts = {_classify(it, known) for it in ast.iter_child_nodes(node)}
    return FROM_RANK if parts & {RANK, FROM_RANK} else None


def _follow(scope: ast.AST, filename: str, known: dict[str, Origin], depth: int = 0) -> None:
    """Bring ``known`` up to date with the assignments of one function or module."""
    for node in _statements(scope):
        if isinstance(node, ast.ImportFrom) and depth < 3:
            theirs = _of_module(sys.modules.get(node.module or ""), depth + 1)
            known |= {
                it.asname or it.name: theirs[it.name] for it in node.names if it.name in theirs
            }
        elif isinstance(node, (ast.Assign, ast.AnnAssign)) and node.value:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            each = (pair for target in targets for pair in pairs(target, node.value))
            named = [(it.id, _classify(its, known)) for it, its in each if isinstance(it, ast.Name)]
            for name, kind in named:
                known.pop(name, None)
                known |= {name: Origin(kind, name, filename, node.lineno)} if kind else {}


@functools.lru_cache(maxsize=1024)
def _of_file(file: sources.File, filename: str, depth: int) -> dict[str, Origin]:
    known: dict[str, Origin] = {}
    _follow(file.tree, filename, known, depth)
    return known


def _of_module(module: Any, depth: int = 0) -> dict[str, Origin]:
    if not (isinstance(module, ModuleType) and sources.is_users_module(module.__name__)):
        return {}
    file = sources.file_named(filename := str(vars(module).get("__file__")))
    return _of_file(file, filename, depth) if file else {}


def _counts_members(file: sources.File, node: ast.AST, name: str) -> bool:
    """Whether the launch's size is used as the job's. It may well give the problem's size."""
    last = name.rpartition(".")[2]
    for use in ast.walk(node):
        if last in (getattr(use, "id", None), getattr(use, "attr", None)):
            around = [
                *itertools.takewhile(lambda it: not isinstance(it, ast.stmt), file.around(use))
            ]
            calls = {getattr(it.func, "attr", "") for it in around if isinstance(it, ast.Call)}
            holder = file.parents[use]
            divides = isinstance(getattr(holder, "op", None), (ast.Div, ast.FloorDiv, ast.Mod))
            is_telling = _USUAL_SIZES.fullmatch(last) or "rank" in ast.unparse(holder)
            if (
                is_telling or (divides and getattr(holder, "left", None) is not use)
            ) and not calls & _STEERING:
                return True
    return False


@functools.lru_cache(maxsize=1024)
def _find_comm_worlds(file: sources.File, node: ast.AST, filename: str) -> list[Origin]:
    found = []
    for part in (it for body in ast.iter_child_nodes(node) for it in ast.walk(body)):
        is_used = getattr(file.parents[part], "attr", "") != "Abort"
        if isinstance(part, ast.Attribute) and part.attr == COMM_WORLD and is_used:
            found.append(Origin(COMM_WORLD, ast.unparse(part), filename, part.lineno))
    return found


def _of_function(fn: FunctionType) -> Iterator[Origin]:
    code, names = fn.__code__, sources.names_in(fn.__code__)
    file, node = sources.file_named(code.co_filename), next(iter(sources.definitions(code)), None)
    if file is None or node is None:
        if COMM_WORLD in names.attributes:
            yield Origin(COMM_WORLD, "MPI.COMM_WORLD", code.co_filename, code.co_firstlineno)
        return
    yield from _find_comm_worlds(file, node, code.co_filename)
    known = dict(_of_file(file, code.co_filename, 0))
    found = []
    for name, attribute in names.loads:
        theirs = _of_module(fn.__globals__.get(name))
        if attribute in theirs:
            found.append(theirs[attribute]._replace(name=f"{name}.{attribute}"))
        elif name in known:
            found.append(known[name]._replace(name=name))
    for scope in [it for it in file.around(node) if isinstance(it, _FUNCTIONS)][::-1]:
        _follow(scope, code.co_filename, known)
    for it in found + [known[name] for name in code.co_freevars if name in known]:
        if it.kind != SIZE or _counts_members(file, node, it.name):
            yield it


def find(graph: Graph) -> list[Origin]:
    """List those that the functions of a fingerprint read, and that none of them assigns."""
    codes = [sources.names_in(fn.__code__) for fn in graph.functions]
    assigned = {name for names in codes for name in names.assigned | names.set_elsewhere}
    found = (origin for fn in graph.functions for origin in _of_function(fn))
    return [it for it in dict.fromkeys(found) if it.name.rpartition(".")[2] not in assigned]
