"""Which values of a module each process must make for itself, such as a pid or a handle."""

import ast
import functools
import os
import re

from dpm._fingerprint import sources
from dpm._fingerprint.nodes import ABSENT, same_atoms
from dpm._shipping import modules
from dpm._shipping.places import Place

_OF_THE_PROCESS = frozenset(
    """getpid current_process gethostname getfqdn uname Get_processor_name COMM_WORLD cpu_count
    sched_getaffinity mkdtemp mkstemp TemporaryDirectory NamedTemporaryFile ctypes CDLL cffi
    load_library""".split()  # noqa: SIM905
)
_OF_THE_ENVIRONMENT = frozenset({"environ", "getenv"})
_DEFINITIONS = ast.FunctionDef, ast.ClassDef


def _names(node: ast.AST) -> set[str]:
    return {getattr(it, "id", None) or getattr(it, "attr", "") for it in ast.walk(node)} - {""}


@functools.lru_cache(maxsize=1024)
def _list_flows(file: sources.File) -> list[tuple[set[str], set[str]]]:
    """For each definition and lasting assignment, the names that it reads and that it sets."""
    flows = []
    shared = {name for it in ast.walk(file.tree) if type(it) is ast.Global for name in it.names}
    for node in ast.walk(file.tree):
        if isinstance(node, _DEFINITIONS):
            flows.append((_names(node), {node.name}))
        elif isinstance(node, (ast.Assign, ast.AnnAssign)) and node.value:
            is_local = any(isinstance(it, ast.FunctionDef) for it in file.around(node))
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            parts = [it for target in targets for it in getattr(target, "elts", [target])]
            parts = [it.value if isinstance(it, ast.Subscript) else it for it in parts]
            names = {it.id for it in parts if isinstance(it, ast.Name)}
            attributes = {it.attr for it in parts if isinstance(it, ast.Attribute)}
            flows.append((_names(node.value), attributes | (names & shared if is_local else names)))
    return flows


def _has_other_environment(module: modules.Imported) -> bool:
    """Whether a variable that it names has changed since its import."""
    differing = os.environb.items() ^ (module.environment or os.environb).items()
    return any(name in module.version.source for name, _ in differing)


def find_names(file_name: str | None = None) -> set[str]:
    """Return the names that come from the process, in the user's modules or else in that file."""
    found = set[str]()
    users = [(it.file, _has_other_environment(it)) for it in modules.imported.values()]
    for name, is_outdated in [(file_name, False)] if file_name else users:
        seeds = found | _OF_THE_PROCESS | (set() if is_outdated else _OF_THE_ENVIRONMENT)
        if seeds.isdisjoint(_list_words(name, len(sources.text_of(name)))):
            continue
        flows = _list_flows(file) if (file := sources.file_named(name)) else []
        while more := {it for read, made in flows if read & seeds for it in made} - seeds:
            seeds |= more
            found |= more
    return found


@functools.lru_cache(maxsize=4096)
def _list_words(file_name: str, length: int) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", os.fsdecode(sources.text_of(file_name))))


def is_as_imported(place: Place, value: object) -> bool:
    """Whether the module's import has put that very value there, as far as one can know."""
    baseline = modules.imported[place[0]].baseline if place[0] in modules.imported else {}
    if (old := baseline.get(place, ABSENT)) is not ABSENT:
        return old is type(value) or same_atoms(old, modules.sign(value))
    outer = next(filter(baseline.__contains__, (place[:n] for n in range(len(place), 1, -1))), None)
    return not baseline or (outer is not None and not isinstance(baseline[outer], type))
