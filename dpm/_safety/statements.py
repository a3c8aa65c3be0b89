"""What only the source shows, since no variable holds it and Python does not hear of it."""

import ast
import functools
import inspect
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any

from dpm._fingerprint import origins, sources
from dpm._fingerprint.flow.libraries import CLOCKS
from dpm._fingerprint.flow.liveness import Pause, way_to
from dpm._safety import messages

Site = tuple[tuple[CodeType, int], ...]  # where each frame waits for a loop's next step
Creation = tuple[ast.Call, str]  # by which a C library empties a file, and the source that has it

_COUNTING = {"zip", "enumerate", "zip_longest", "islice", "pairwise", "accumulate", "batched"}
_USES = {"local", "padded", "swap", "gather", "migrate", "rebalance"}
_LAYOUT = {"shape", "size", "ndim", "dtype", "nbytes", "len", "empty_like", "zeros_like"}
_LAYOUT |= {"ones_like", "full_like"}
# A function that does nothing in its steps, and says which this entry has had.
_IDLE = re.compile(r"(list\(|\[\*)\w+\.steps\([^()]*\)[)\]]")
_LOCK = re.compile(r"(?<![bc])lock|acquire|semaphore|mutex", re.IGNORECASE)
_TAKING = "flock", "acquire"
_CREATING = {"File", "Dataset", "HDFStore", "open_file"}  # h5py's, netCDF4's and so on
_WRITERS = {"XDMFFile", "VTKFile", "VTXWriter"}  # dolfinx's, which take a communicator first
_PROBES = {"exists", "isfile", "is_file", "getsize", "glob", "iglob", "rglob", "listdir", "iterdir"}
_PREPARING = {"mkdir", "makedirs", "join", "Path", "dirname", "print", "FileNotFoundError", "exit"}


def _name_of(node: ast.AST | None) -> str:
    node = node.func if isinstance(node, ast.Call) else node
    return getattr(node, "attr", None) or getattr(node, "id", "")


def _calls_outside_steps(node: ast.AST) -> Iterator[ast.AST]:
    if _name_of(node) != "steps":
        yield node
        for part in ast.iter_child_nodes(node):
            yield from _calls_outside_steps(part)


def _find_wrapper_in(code: CodeType, line: int, takes_steps: bool) -> str | None:
    statement = (way_to(code, line) or ([], [ast.Pass()]))[1][-1]
    where = code.co_filename, line
    value = statement.iter if isinstance(statement, ast.For) else getattr(statement, "value", None)
    if value is None:
        return None
    calls = [_name_of(it) for it in _calls_outside_steps(value) if isinstance(it, ast.Call)]
    if isinstance(statement, ast.For) or isinstance(value, (ast.Yield, ast.YieldFrom)):
        name = next(filter(_COUNTING.__contains__, calls), None)
        return messages.wrapped_steps(name, where) if name else None
    is_idle = isinstance(statement, ast.Return) and _IDLE.fullmatch(ast.unparse(value))
    is_kept = takes_steps and not (is_idle or isinstance(statement, ast.Expr))
    if is_kept and not {"next", "__next__"}.intersection(calls):
        return messages.wrapped_steps(f"{ast.unparse(value):.60}", where)
    return None


def find_wrapper(site: Site) -> str | None:
    """Describe something that takes the steps from ``world.steps``, and has a state of its own."""
    takes_steps = True  # as the innermost frame does, and one that a generator gives them to
    for code, line in site:
        if found := _find_wrapper_in(code, line, takes_steps):
            return found
        takes_steps = bool(code.co_flags & inspect.CO_GENERATOR)
    return None


def _computes(node: ast.AST) -> bool:
    calls = (it for it in ast.walk(node) if isinstance(it, ast.Call))
    is_kept = _name_of(node) in ("phase", "once")
    return not is_kept and (any(calls) or isinstance(node, (ast.Attribute, ast.Subscript)))


def find_held_value(site: Site) -> str | None:
    """Describe a statement that has computed something, and holds it while it calls the loop."""
    for (inner, _), (code, line) in itertools.pairwise(site):
        file, way = sources.file_named(code.co_filename), way_to(code, line)
        if not (file and way) or isinstance(statement := way[1][-1], (ast.For, ast.Expr)):
            continue
        calls = [it for it in ast.walk(statement) if isinstance(it, ast.Call)]
        for call in (it for it in calls if _name_of(it) == inner.co_name):
            chain = [call, *itertools.takewhile(lambda it: it is not statement, file.around(call))]
            for part, holder in itertools.pairwise(chain):
                others = (it for it in ast.iter_child_nodes(holder) if isinstance(it, ast.expr))
                before = itertools.takewhile(lambda it: it is not part, others)  # noqa: B023
                earlier = (it for it in before if it is not getattr(holder, "func", None))
                if hasattr(holder, "generators") or any(map(_computes, earlier)):
                    return messages.held_value(inner.co_name, (code.co_filename, line))
    return None


def find_lock(site: Site) -> str | None:
    """Describe a lock that is held round the loop, for which a rehearsal would wait for ever."""
    for code, line in site:
        body, way = way_to(code, line) or ([], [])
        taken = [item.context_expr for it in way for item in getattr(it, "items", ())]
        own = code.co_varnames + code.co_cellvars + code.co_freevars
        if sources.names_in(code).attributes.union(own).isdisjoint(_TAKING):
            body = []  # a newcomer would walk it within the pause
        earlier = (it for each in body for it in ast.walk(each) if isinstance(it, ast.Call))
        taken += [it for it in earlier if _name_of(it) in _TAKING and it.lineno < line]
        for node in taken:
            if _LOCK.search(ast.unparse(node)):
                return messages.held_lock((code.co_filename, node.lineno))
    return None


def has_cleanup(site: Site) -> bool:
    ways = filter(None, (way_to(*place) for place in site))
    return any(isinstance(it, (ast.With, ast.Try)) for _, way in ways for it in way)


@functools.lru_cache(maxsize=1024)
def uses_values(filename: str, line: int) -> bool:
    """Whether that line takes more of an array or of rows than their layout."""
    if (file := sources.file_named(filename)) is None:
        return True
    nodes = (it for it in file.parents if isinstance(it, ast.Attribute) and it.attr in _USES)
    here = (it for it in nodes if it.lineno <= line <= (it.end_lineno or 0))
    return any(_name_of(file.parents[it]) not in _LAYOUT for it in here)


@functools.lru_cache(maxsize=256)
def timed_names(code: CodeType) -> set[str]:
    """Return the variables and attributes that the code computes from a clock or the generation."""
    nodes = (it for body in sources.definitions(code) for it in ast.walk(body))
    found = set[str]()
    assignments = (it for it in nodes if isinstance(it, (ast.Assign, ast.AugAssign)))
    for node in sorted(assignments, key=lambda it: it.lineno):
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        for target, value in (it for each in targets for it in origins.pairs(each, node.value)):
            holder = target.value if isinstance(target, ast.Subscript) else target
            parts = list(ast.walk(value))
            calls = {_name_of(it) for it in parts if isinstance(it, ast.Call)}
            if calls & CLOCKS or {*found, "generation"}.intersection(map(_name_of, parts)):
                found.update(filter(None, [_name_of(holder)]))
    return found


def find_assignment(name: str, pauses: Sequence[Pause]) -> messages.Line | None:
    """Return the last line before the loop that assigns to a variable or attribute of that name."""
    for frame, line in pauses:
        nodes = (it for body in sources.definitions(frame.f_code) for it in ast.walk(body))
        targets: Any = (it for it in nodes if isinstance(getattr(it, "ctx", None), ast.Store))
        if lines := [it.lineno for it in targets if _name_of(it) == name and it.lineno < line]:
            return frame.f_code.co_filename, max(lines)
    return None


def _run_calls(
    node: ast.AST, before: int, helpers: dict[str, CodeType], filename: str, is_sure: bool
) -> Iterator[Creation]:
    """Give the calls of the statements above that line, and of the helpers called there."""
    for part in ast.iter_child_nodes(node):
        is_guarded = is_sure and isinstance(part, ast.If) and "rank" not in ast.unparse(part.test)
        is_loop = isinstance(part, ast.For) and "steps" in map(_name_of, ast.walk(part.iter))
        is_later = isinstance(part, ast.stmt) and part.lineno >= before
        if is_guarded or is_loop or is_later or isinstance(part, (ast.FunctionDef, ast.Lambda)):
            continue
        if isinstance(part, ast.Call):
            yield part, filename
            if code := helpers.pop(_name_of(part), None):
                for body in sources.definitions(code):
                    yield from _run_calls(body, 2**31, helpers, code.co_filename, is_sure)
        yield from _run_calls(part, before, helpers, filename, is_sure)


def _set_up_calls(
    pauses: Sequence[Pause], functions: list[FunctionType], names: set[str], is_sure: bool
) -> Iterator[Creation]:
    """Give those of these names. With ``is_sure``, only those that every entry makes."""
    helpers = {fn.__name__: fn.__code__ for fn in functions}
    paused = [pause.frame.f_code for pause in pauses]
    codes = [*helpers.values(), *paused]
    helpers = {name: code for name, code in helpers.items() if code not in paused}
    if any(names & sources.names_in(code).attributes for code in codes):
        for frame, line in pauses:
            for body in sources.definitions(frame.f_code):
                calls = _run_calls(body, line + 1, helpers, frame.f_code.co_filename, is_sure)
                yield from (it for it in calls if _name_of(it[0]) in names)


def looks_for_files(pauses: Sequence[Pause], functions: list[FunctionType]) -> bool:
    """Whether the set-up asks which files there are, for more than to make a folder or to fail."""
    for call, filename in _set_up_calls(pauses, functions, _PROBES, is_sure=False):
        file = sources.file_named(filename)
        statement = file and next(it for it in file.around(call) if isinstance(it, ast.stmt))
        if not isinstance(statement, (ast.If, ast.Assert)):
            return True
        for part in ast.walk(statement):
            is_other = isinstance(part, ast.Call) and _name_of(part) not in _PROBES | _PREPARING
            if is_other or isinstance(part, (ast.Assign, ast.Return)):
                return True
    return False


def find_creations(pauses: Sequence[Pause], functions: list[FunctionType]) -> Iterator[Creation]:
    """Give the calls by which the set-up has a C library empty a file."""
    for call, filename in _set_up_calls(pauses, functions, _CREATING, is_sure=True):
        modes = [*call.args[1:2], *(it.value for it in call.keywords if it.arg == "mode")]
        if "w" in [getattr(it, "value", 0) for it in modes]:
            yield call, filename
    for call, filename in _set_up_calls(pauses, functions, _WRITERS, is_sure=True):
        modes = [*call.args[2:3], *(it.value for it in call.keywords if "mode" in str(it.arg))]
        if "w" in [getattr(it, "value", 0) for it in modes] or "VTX" in ast.unparse(call.func):
            yield call, filename


def version_of(creation: Creation, pause: Pause) -> tuple[int, int] | None:
    """Return its file's size and date, if the file is known and closed before the loop."""
    call, filename = creation
    arguments = call.args[ast.unparse(call.func).rpartition(".")[2] in _WRITERS :]
    first, file = next(iter(arguments), None), sources.file_named(filename)
    path = {**pause.frame.f_globals, **pause.frame.f_locals}.get(getattr(first, "id", ""))
    path = first.value if isinstance(first, ast.Constant) else path
    holder = file.parents.get(file.parents[call]) if file else None
    is_closed = isinstance(holder, ast.With) and (holder.end_lineno or 0) < pause.line
    if is_closed and isinstance(path, (str, os.PathLike)) and os.path.exists(path):
        return os.stat(path).st_size, os.stat(path).st_mtime_ns
    return None
