"""Which values of a module each process must make for itself, such as a pid or a handle."""

import ast
import functools
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from dpm._base.environment import is_own
from dpm._fingerprint import sources
from dpm._fingerprint.nodes import ABSENT, same_atoms
from dpm._fingerprint.origins import pairs
from dpm._shipping import modules, places
from dpm._shipping.places import Place

_OF_THE_PROCESS = frozenset(
    """getpid current_process gethostname getfqdn uname Get_processor_name ctypes CDLL cffi
    load_library""".split()  # noqa: SIM905
)
# Under mpiexec each member has its own of these too. A worker has the caller's, as a fork would.
OF_A_MEMBER = frozenset("mkdtemp mkstemp TemporaryDirectory NamedTemporaryFile uuid1 uuid4".split())  # noqa: SIM905
# A newcomer's holds only its own batch, so for that the owner's values are better.
OF_A_LAUNCH = frozenset({"COMM_WORLD"})
# These count if an initializer may have changed the environment, or a launcher has.
OF_THE_ENVIRONMENT = frozenset({"environ", "getenv"})


class _Flow(NamedTuple):
    read: set[str]
    target: str  # the name of a variable, a function, an attribute or a key


def defaults_of(function: str) -> str:
    return f"the defaults of {function}"


def _last_name(node: ast.AST) -> str | None:
    match node:
        case ast.Name(name) | ast.Attribute(_, name) | ast.Subscript(_, ast.Constant(str(name))):
            return name
    return _last_name(node.value) if isinstance(node, (ast.Subscript, ast.Starred)) else None


def _split(target: str | None, value: ast.AST) -> Iterator[_Flow]:
    """A dict's item or a keyword is a target of its own."""
    parts: list[tuple[str | None, ast.AST]] = []
    if isinstance(value, ast.Dict):
        keys = (getattr(it, "value", None) for it in value.keys)
        parts = [
            (k if type(k) is str else target, v) for k, v in zip(keys, value.values, strict=True)
        ]
    elif isinstance(value, ast.Call):
        parts = [(target, it) for it in (value.func, *value.args)]
        parts += [(it.arg or target, it.value) for it in value.keywords]
    elif target:
        names = (getattr(it, "id", None) or getattr(it, "attr", "") for it in ast.walk(value))
        yield _Flow({*names} - {""}, target)
    for name, part in parts:
        yield from _split(name, part)


@functools.lru_cache(maxsize=1024)
def _list_flows(file: sources.File) -> list[_Flow]:
    flows = list[_Flow]()
    for node in ast.walk(file.tree):
        match node:
            case ast.Assign(targets, value):
                for target, part in (it for each in targets for it in pairs(each, value)):
                    flows += _split(_last_name(target), part)
            case ast.AnnAssign(target, _, ast.AST() as value) | ast.AugAssign(target, _, value):
                flows += _split(_last_name(target), value)
            case ast.FunctionDef(name, arguments):
                for default in filter(None, (*arguments.defaults, *arguments.kw_defaults)):
                    flows += _split(defaults_of(name), default)
            case ast.Return(ast.AST() as value):
                owner = next(it for it in file.around(node) if hasattr(it, "args"))
                flows += _split(getattr(owner, "name", None), value)
            case ast.Expr(ast.Call(ast.Attribute(holder, "append" | "update" | "add")) as call):
                flows += _split(_last_name(holder), call)
    return flows


@functools.lru_cache(maxsize=4096)
def _list_words(text: bytes | str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", os.fsdecode(text)))


def find_names(file_name: str, more_seeds: frozenset[str] | set[str] = frozenset()) -> set[str]:
    """Return the names in a file whose values come from the process, or from those seeds."""
    words = _list_words(sources.text_of(file_name))
    seeds = _OF_THE_PROCESS | more_seeds
    if "environ" in words or "getenv" in words:
        seeds |= OF_THE_ENVIRONMENT if any(is_own(it, is_far=True) for it in words) else set()
    file = None if seeds.isdisjoint(words) else sources.file_named(file_name)
    flows, found = _list_flows(file) if file else [], set[str]()
    while more := {it.target for it in flows if it.read & seeds} - found:
        found |= more
        seeds |= more
    return found | (more_seeds & words)


def find_all_names(seeds: frozenset[str]) -> dict[str, set[str]]:
    """Return those of each of the user's modules. One that names another shares names with it."""
    found: dict[str, set[str]] = {}
    for name, module in list(modules.imported.items()):
        words = _list_words(sources.text_of(module.file))
        named = [it for it in found if found[it] and it.rpartition(".")[2] in words]
        theirs = words.intersection(it for other in named for it in found[other])
        theirs -= {
            it
            for it in theirs
            if it not in vars(module.module) and not _is_taken(module, named, it)
        }
        found[name] = find_names(module.file, seeds | theirs)
        for place in module.set_elsewhere:
            found.setdefault(place[0], set()).update(found[name].intersection(place[1:]))
    return found


def _is_taken(module: modules.Imported, others: list[str], name: str) -> bool:
    return any(f"{it.rpartition('.')[2]}.{name}".encode() in module.version.source for it in others)


def is_as_imported(place: Place, value: object) -> bool:
    """Whether the module's import has put that very value there."""
    baseline = modules.imported[place[0]].baseline if place[0] in modules.imported else {}
    old = baseline.get(place, ABSENT)
    return old is not ABSENT and (old is type(value) or same_atoms(old, modules.sign(value)))


def is_untouched(place: Place) -> bool:
    """Whether that holds for a variable's value and for all its parts."""
    noted = modules.imported.get(place[0])
    if noted is None or (value := places.get(noted.module, *place[1:])) is ABSENT:
        return False
    found = places.walk(type("", (), {place[-1]: value}), place[:-1], is_thorough=False)
    return all(is_as_imported(at, it) for at, it, _ in found)
