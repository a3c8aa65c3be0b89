"""The parameters that the user's functions take from the command line and the environment."""

import ast
import os
import re
import sys
from collections.abc import Iterator, Sequence
from types import FunctionType
from typing import NamedTuple

from dpm._base import environment
from dpm._fingerprint import sources

COMMAND_LINE = "the command line"

_PARSERS = {"parse_args", "parse_known_args"}
_WAYS = {"argv", "environ", "getenv"}
_REPORTING = {"print", "pprint", "write", "debug", "info", "warning", "warn", "error", "log"}
_TIMING = {"sleep", "exit", "_exit", "abort", "Abort", "kill", "raise_signal", "stop"}
_RESIZING = {"resize", "grow", "shrink", "request_resize"}
_ARRAY_INDICES = "SLURM_ARRAY_TASK_ID", "PBS_ARRAY_INDEX", "PBS_ARRAYID", "LSB_JOBINDEX"


class Prefix(NamedTuple):
    text: str


def _is_parameter(name: str) -> bool:
    """The others describe a launch, and may differ in the next."""
    is_launchs = name.startswith("DPM_") or name.endswith("_THREADS") or name == "PYTHONHASHSEED"
    return name in _ARRAY_INDICES or not (is_launchs or environment.is_own(name, is_far=True))


def _leaves_answer_alone(statement: ast.AST) -> bool:
    """Whether it only prints, waits, resizes the job or ends it."""
    match statement:
        case ast.If(_, body, otherwise):
            return all(map(_leaves_answer_alone, [*body, *otherwise]))
        case ast.Expr(ast.Call(ast.Attribute(ast.Name("world"), name))) if name in _RESIZING:
            return True
        case ast.Expr(ast.Call(ast.Name(name) | ast.Attribute(_, name))):
            return name in _REPORTING | _TIMING
    return isinstance(statement, (ast.Assert, ast.Pass, ast.Raise))


def _is_kept(file: sources.File, node: ast.AST) -> bool:
    statement = next(it for it in file.around(node) if isinstance(it, (ast.stmt, ast.Lambda)))
    assigns = any(isinstance(it, ast.NamedExpr) for it in ast.walk(statement))
    return assigns or not _leaves_answer_alone(statement)


def _key_of(file: sources.File, node: ast.AST) -> ast.AST | None:
    """Return the expression for the item that is read, or the node itself if that is unclear."""
    holder = file.parents[node]
    if isinstance(holder, ast.Attribute):  # a method
        if holder.attr in ("update", "setdefault", "pop", "copy"):
            return None
        holder = file.parents[holder]
    match holder:
        case ast.Subscript(_, key, context):
            return key if isinstance(context, ast.Load) else None
        case ast.Call(_, [key, *_]) | ast.Compare(key) if key is not node:
            return key
    return node


def _value_of(key: ast.AST) -> object:
    """Return a constant's value, or the start of a text that is put together, or else None."""
    match key:
        case ast.Constant(value):
            return value
        case ast.BinOp(ast.Constant(str(prefix)), ast.Add()) | ast.JoinedStr(
            [ast.Constant(str(prefix)), *_]
        ):
            return Prefix(prefix)
    return None


def _find_reads(fn: FunctionType) -> Iterator[tuple[str, object]]:
    """Give each way in which it reads, with the key if that is written out."""
    code = fn.__code__
    if _WAYS.isdisjoint(sources.names_in(code).attributes):
        return
    file = sources.file_named(code.co_filename)
    for node in (it for body in sources.definitions(code) for it in ast.walk(body)):
        way = getattr(node, "attr", getattr(node, "id", None))
        if file and way in _WAYS and _is_kept(file, node) and (key := _key_of(file, node)):
            yield str(way), _value_of(key)


def find(functions: Sequence[FunctionType]) -> dict[str, str | None]:
    """Return each parameter's text by its path."""
    names = [sources.names_in(fn.__code__) for fn in functions]
    found: dict[str, str | None] = {}
    reads = [it for fn in functions for it in _find_reads(fn)]
    reads += [("argv", None) for it in names if _PARSERS & it.attributes]
    if any("expandvars" in it.attributes for it in names):
        texts = (it for each in names for it in each.texts)
        reads += [("environ", name) for it in texts for name in re.findall(r"\$\{?(\w+)", it)]
    for way, key in reads:
        if way != "argv" and isinstance(key, Prefix):
            family = filter(_is_parameter, sorted(os.environ))
            pairs = [(it, os.environ[it]) for it in family if it.startswith(key.text)]
            found[f"os.environ[{key.text + '*'!r}]"] = ascii(pairs)
        elif way != "argv":
            guesses = (it for each in names for it in each.texts if it.isupper())
            for name in filter(_is_parameter, [key] if isinstance(key, str) else sorted(guesses)):
                found[f"os.environ[{name!r}]"] = os.environ.get(name)
        elif not isinstance(key, int):
            found[COMMAND_LINE] = ascii(sys.argv[1:])
        elif key > 0:
            found[f"sys.argv[{key}]"] = sys.argv[key] if key < len(sys.argv) else None
    return found
