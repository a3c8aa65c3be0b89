"""The fingerprint of a call of the user's function, in a form that another process can compare.

It is a short text for each path, such as ``options.dt``. Numbers stand as they are, for the
message. All else is a digest, and so is each path, because an argument may be a password.
"""

import ast
import collections
import enum
import functools
import inspect
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib.machinery import PathFinder
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from dpm._fingerprint import digests, origins, sources, surroundings
from dpm._fingerprint.flow.libraries import CLOCKS
from dpm._fingerprint.graph import Graph, checksum
from dpm._fingerprint.nodes import ABSENT, Node, spell

FUNCTION = "the function"
ANY = "*"  # in place of a value that does not matter, and of all within it
Digests = dict[str, str]  # by the digest of each path

_MOST_PARTS, _DEEPEST = 32, 16  # beyond which an object has one digest
_LARGEST_SHOWN = 2**128
_DIFFERENCES_SHOWN = 3
_EARLIEST_READING = time.time() - 3600  # the script may have read the clock before this was loaded
_CODE = "code of "


class Opaque:
    """The base of a function or an argument that stands in a call by its class alone."""


def _name_arguments(fn: Callable[..., Any], count: int) -> list[str]:
    code = getattr(inspect.unwrap(fn), "__code__", None)
    names = code.co_varnames[1 + isinstance(fn, MethodType) : code.co_argcount] if code else ()
    return [names[it] if it < len(names) else f"argument {it + 1}" for it in range(count)]


def variables_of(
    fn: Callable[..., Any], args: Iterable[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the objects of a call, under the function's own names for them."""
    sources.adopt_home(fn)
    inner: Any = fn
    while isinstance(inner, functools.partial):
        inner = inner.func
    found = {} if isinstance(inner, FunctionType) else {"self": getattr(inner, "__self__", inner)}
    args = list(args)
    found |= zip(_name_arguments(fn, len(args)), args, strict=True)
    return found | {name: kwargs[name] for name in sorted(kwargs)} | {FUNCTION: fn}


def _describe_atom(value: Any) -> str:
    if isinstance(value, (str, bytes)):
        return digests.spell_string(value)
    if isinstance(value, int) and abs(value) > _LARGEST_SHOWN:
        return "#" + digests.of_text(hex(value))
    return repr(value)


def _describe_node(node: Node) -> str:
    """Leave out its parts, but for the names of its attributes."""
    if isinstance(node.summary, tuple) and node.summary[0] == "number":
        return str(node.summary[1])
    is_enum = isinstance(node.value, enum.EnumMeta)  # whose attributes vary with Python's version
    names = [key for key in node.parts if key[0] == "." and type(key) is str and not is_enum]
    digest = "#" + digests.of_text(digests.spell_summary(node.summary) + ascii(sorted(names)))
    return f"{_CODE}{node.value.__name__} {digest}" if type(node.summary) is CodeType else digest


def _walk(graph: Graph) -> Iterator[tuple[str, Any, str]]:
    """Give each path with its value and its text. An object's parts go by its shortest path."""
    scopes = sorted(graph.namespaces.values(), key=lambda scope: str(scope.prefix))
    pending = collections.deque((root, "", 0) for root in (graph.lasting, *scopes))
    first_paths: dict[Node, str] = {}
    while pending:
        holder, outer, depth = pending.popleft()
        keys = holder.parts if holder is graph.lasting else sorted(holder.parts, key=digests.spell)
        for key in keys:
            part, path = holder.parts[key], spell(outer, holder, key)
            if key == "globals":
                continue
            if type(part) is not Node:
                yield path, part, "" if part is ABSENT else _describe_atom(part)
            elif part.prefix is not None:
                pending.append((part, path, depth))
            elif part in first_paths:
                yield path, part.value, "#" + digests.of_text(first_paths[part])
            elif _counts_whole(part, depth):
                yield path, part.value, "#" + digests.of_node(part)
            else:
                yield path, part.value, _describe_node(part)
                pending.append((part, path, depth + 1))
                if part.parts and type(part.value) is not tuple:  # equal ones may be one object
                    first_paths[part] = path


def _counts_whole(node: Node, depth: int) -> bool:
    is_long = len(node.parts) > _MOST_PARTS and isinstance(node.value, (list, tuple))
    is_deep = depth > _DEEPEST and not isinstance(node.value, (type, FunctionType))
    return node.is_whole or is_long or is_deep


def _find_late_imports(graph: Graph) -> Iterator[tuple[str, str]]:
    """Give the name and the file of each of the user's modules that a function imports."""
    names = {name for fn in graph.functions for name in sources.names_in(fn.__code__).imports}
    for name in sorted(names):
        places, spec = None, None
        for part in name.split("."):
            if (spec := PathFinder.find_spec(part, places)) is None:
                break
            places = list(spec.submodule_search_locations or ())
        if spec and spec.origin and sources.is_users_file(spec.origin):
            yield name, spec.origin


def _is_within(path: str, outers: set[str]) -> bool:
    ends = (place for place, letter in enumerate(path + ".") if letter in ".[")
    return bool(outers) and any(path[:end] in outers for end in ends)


def state_difference(path: str, old: str, new: str) -> str:
    if old.startswith(_CODE) and new.startswith(_CODE):
        old, new = (it.removeprefix(_CODE).partition(" #")[0] for it in (old, new))
        if old == new:
            return f"the code of {new} has changed"
    return f"{path} differs" if "#" in old + new else f"{path} was {old}, but is now {new}"


def summarize(differences: list[str]) -> str:
    rest = len(differences) - _DIFFERENCES_SHOWN
    return "; ".join(differences[:_DIFFERENCES_SHOWN]) + (f"; and {rest} more" if rest > 0 else "")


class Call(NamedTuple):
    texts: dict[str, str]  # by path
    labels: dict[str, str]  # the path of each argument, by such as "argument 1"
    unset: set[str]  # the globals that the code names, and that have no value
    files: list[str]  # that hold its code and its globals

    def digests(self, ignored: Iterable[str] = ()) -> Digests:
        """Return what may be stored, without the values at those paths."""
        ignored = set(ignored)
        return {
            digests.of_text(path): ANY if _is_within(path, ignored) else text
            for path, text in self.texts.items()
        }

    def differences(self, saved: Digests) -> list[str]:
        """A path that only one side has shows as a difference in what holds it, or in the code."""
        found, ignored = dict[str, None](), set[str]()
        for path, text in self.texts.items():
            old = saved.get(digests.of_text(path), text)
            if ANY in (old, text):
                ignored.add(path)
            elif old != text and not _is_within(path, ignored):
                found[state_difference(path, old, text)] = None
        return list(found)

    def changes_since(self, before: "Call", ignored: set[str]) -> list[str]:
        """Say what has become of the same call in this process."""
        new = sorted((before.unset & self.texts.keys()) - ignored)
        return self.differences(before.digests(ignored)) + [f"{path} is new" for path in new]


def _make_graph(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Graph:
    variables = variables_of(fn, args, kwargs).items()
    seen = {name: type(it).__name__ if isinstance(it, Opaque) else it for name, it in variables}
    return Graph(seen, is_portable=True)


def values_of(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """Return by path the values that ``of`` has texts for."""
    found = list(_walk(_make_graph(fn, args, kwargs)))
    return {path: value for path, value, _ in reversed(found)}


def _is_variable(path: str, name: str) -> bool:
    module, dot, last = path.rstrip("'").rpartition(".")
    return last == name.rpartition(".")[2] and (not dot or module in sys.modules)


def _find_timers(graph: Graph) -> Iterator[str]:
    """Give each attribute to which the code assigns a reading of the clock, and nothing else."""
    readings, others = set[str](), set[str]()
    trees = (tree for fn in graph.functions for tree in sources.definitions(fn.__code__))
    for node in (it for tree in trees for it in ast.walk(tree) if isinstance(it, ast.Assign)):
        called = node.value.func if isinstance(node.value, ast.Call) else None
        is_reading = getattr(called, "attr", getattr(called, "id", None)) in CLOCKS
        names = (it.attr for it in node.targets if isinstance(it, ast.Attribute))
        (readings if is_reading else others).update(names)
    return (f".{name}" for name in readings - others)


def of(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Call:
    graph = _make_graph(fn, args, kwargs)
    texts, unset = dict[str, str](), set[str]()
    for path, value, text in _walk(graph):
        if value is ABSENT:
            unset.add(path)
            continue
        while path in texts:  # two functions have variables of one name
            path += "'"
        is_reading = type(value) is float and _EARLIEST_READING <= value <= time.time()
        texts[path] = ANY if is_reading else text
        if issubclass(type(value), collections.OrderedDict) and dict.__len__(value) > 1:
            # Under a path of its own, so that a checkpoint without it still resumes.
            texts[f"{path}.keys()"] = f"#{checksum([*collections.OrderedDict.keys(value)]):x}"
    texts |= {path: _describe_atom(it) for path, it in surroundings.find(graph.functions).items()}
    texts["the number of arguments"] = str(len(args))
    texts["the set of keywords"] = _describe_atom(ascii(sorted(kwargs)))
    files = {fn.__code__.co_filename for fn in graph.functions}
    files |= {str(scope.value.get("__file__")) for scope in graph.namespaces.values()}
    for name, file in _find_late_imports(graph):  # which may not be loaded yet
        texts[f"the module {name}"] = f"{_CODE}{name} #{digests.of_text(sources.spell_file(file))}"
        files.add(file)
    for origin in origins.find(graph):
        if origin.kind != origins.FROM_RANK:
            texts |= {path: ANY for path in texts if _is_variable(path, origin.name)}
    timers = tuple(_find_timers(graph))
    texts |= {path: ANY for path in texts if path.endswith(timers)}
    names = _name_arguments(fn, len(args))
    labels = {f"argument {number}": name for number, name in enumerate(names, 1)}
    labels |= {f"argument {name!r}": name for name in kwargs}
    return Call(texts, labels, unset - texts.keys(), sorted(files))
