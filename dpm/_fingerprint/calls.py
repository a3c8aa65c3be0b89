"""The fingerprint of a call of the user's function, in a form that another process can compare.

It is a short text for each path, such as ``options.dt``. Numbers stand as they are, for the
message. All else is a digest, and so is each path, because an argument may be a password.
"""

import collections
import functools
import inspect
import numbers
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib.machinery import PathFinder
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from dpm._fingerprint import digests, origins, sources
from dpm._fingerprint.graph import Graph
from dpm._fingerprint.nodes import ABSENT, Node, spell

FUNCTION = "the function"
ANY = "*"  # in place of a value that does not matter, and of all within it
Digests = dict[str, str]  # by the digest of each path

_MOST_PARTS, _DEEPEST = 32, 16  # beyond which an object has one digest
_CODE = "code of "


def variables_of(
    fn: Callable[..., Any], args: Iterable[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the objects of a call, under the function's own names for them."""
    sources.adopt_home(fn)
    inner: Any = fn
    while isinstance(inner, functools.partial):
        inner = inner.func
    found = {} if isinstance(inner, FunctionType) else {"self": getattr(inner, "__self__", inner)}
    code = getattr(inspect.unwrap(fn), "__code__", None)
    names = code.co_varnames[1 + isinstance(fn, MethodType) : code.co_argcount] if code else ()
    for place, value in enumerate(args):
        found[names[place] if place < len(names) else f"argument {place + 1}"] = value
    return found | {name: kwargs[name] for name in sorted(kwargs)} | {FUNCTION: fn}


def _describe(part: Any, is_whole: bool) -> str:
    if type(part) is not Node:
        is_shown = part is None or (isinstance(part, numbers.Number) and abs(part) < 1e300)
        return repr(part) if is_shown else "#" + digests.of_text(ascii(part))
    if is_whole:
        return "#" + digests.of_node(part)
    if isinstance(part.summary, tuple) and part.summary[0] == "number":
        return str(part.summary[1])
    digest = digests.of_text(digests.spell_summary(part.summary))
    return (
        f"{_CODE}{part.value.__name__} #{digest}"
        if type(part.summary) is CodeType
        else "#" + digest
    )


def _describe_paths(graph: Graph) -> Iterator[tuple[str, str]]:
    pending = collections.deque((root, "", 0) for root in graph.roots())
    first_paths: dict[Node, str] = {}
    while pending:
        holder, outer, depth = pending.popleft()
        for key in holder.parts if holder is graph.lasting else sorted(holder.parts, key=repr):
            part, path = holder.parts[key], spell(outer, holder, key)
            if key == "globals" or part is ABSENT:
                continue
            if type(part) is not Node:
                yield path, _describe(part, False)
            elif part.prefix is not None:
                pending.append((part, path, depth))
            elif part in first_paths:
                yield path, "#" + digests.of_text(first_paths[part])
            else:
                is_code = isinstance(part.value, (type, FunctionType))
                is_large = len(part.parts) > _MOST_PARTS and isinstance(part.value, (list, tuple))
                is_whole = part.is_whole or is_large or (depth > _DEEPEST and not is_code)
                yield path, _describe(part, is_whole)
                if part.parts and not is_whole:
                    pending.append((part, path, depth + 1))
                    if type(part.value) is not tuple:  # equal tuples may or may not be one object
                        first_paths[part] = path


def _imported_later(graph: Graph) -> Iterator[tuple[str, str]]:
    """A module that only a function imports may not be loaded yet, so all of its source counts."""
    pending = [name for fn in graph.functions for name in sources.names_in(fn.__code__).imports]
    for name in sorted(set(pending)):
        places, spec = None, None
        for part in name.split("."):
            if (spec := PathFinder.find_spec(part, places)) is None:
                break
            places = list(spec.submodule_search_locations or ())
        if spec and spec.origin and sources.is_users_file(spec.origin):
            yield (
                f"the module {name}",
                f"{_CODE}{name} #{digests.of_text(sources.spell_file(spec.origin))}",
            )


def _is_within(path: str, outers: Iterable[str]) -> bool:
    return any(path == it or path.startswith((f"{it}.", f"{it}[")) for it in outers)


def _state(path: str, old: str, new: str) -> str:
    if old.startswith(_CODE) and new.startswith(_CODE):
        was, now = (it.removeprefix(_CODE).partition(" #")[0] for it in (old, new))
        return (
            f"the code of {now} has changed"
            if was == now
            else f"{path} was {was}, but is now {now}"
        )
    return f"{path} differs" if "#" in old + new else f"{path} was {old}, but is now {new}"


class Call(NamedTuple):
    texts: dict[str, str]  # by path
    labels: dict[str, str]  # the path of each argument, by such as "argument 1"

    def digests(self, ignored: Iterable[str] = ()) -> Digests:
        """Return what may be stored, without the values at those paths."""
        ignored = list(ignored)
        return {
            digests.of_text(path): ANY if _is_within(path, ignored) else text
            for path, text in self.texts.items()
        }

    def differences(self, saved: Digests) -> list[str]:
        """A path that only one side has shows as a difference in what holds it, or in the code."""
        found, ignored = dict[str, None](), list[str]()
        for path, text in self.texts.items():
            old = saved.get(digests.of_text(path), text)
            if ANY in (old, text):
                ignored.append(path)
            elif old != text and not _is_within(path, ignored):
                found[_state(path, old, text)] = None
        return list(found)


def of(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Call:
    variables = variables_of(fn, args, kwargs)
    graph = Graph(variables, is_portable=True)
    texts = {"the number of arguments": str(len(args)), "the set of keywords": ""}
    texts["the set of keywords"] = _describe(sorted(kwargs), False)
    for path, text in (*_describe_paths(graph), *_imported_later(graph)):
        while path in texts:  # two functions have variables of one name
            path += "'"
        texts[path] = text
    for origin in origins.find(graph):
        if origin.kind != origins.FROM_RANK:
            own = (it for it in texts if it.rpartition(".")[2] == origin.name.rpartition(".")[2])
            texts |= {path: ANY for path in own if _is_variable(path)}
    names = [name for name in variables if name not in ("self", FUNCTION)]
    labels = [f"argument {place + 1}" for place in range(len(args))]
    labels += [f"argument {name!r}" for name in sorted(kwargs)]
    return Call(texts, dict(zip(labels, names, strict=False)))


def _is_variable(path: str) -> bool:
    module, dot, _ = path.rpartition(".")
    return not dot or module in sys.modules
