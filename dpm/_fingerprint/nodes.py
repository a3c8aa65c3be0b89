"""The parts of a fingerprint, and how the way to each is spelled."""

import contextlib
import functools
from collections.abc import Iterable
from types import CodeType, MemberDescriptorType
from typing import Any

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
ABSENT = object()  # in place of a variable that has no value

# An attribute or a variable is ".name", and an item is (key,). A bare name leads to more variables.
Key = str | tuple[Any]
Slot = tuple[Any, Key]  # the identity of what holds a value, and its key there


class Node:
    """One object. Its ``parts`` are atoms, or the nodes of other objects."""

    __slots__ = (
        "array",
        "identity",
        "is_resource",
        "is_whole",
        "parts",
        "prefix",
        "summary",
        "value",
    )

    def __init__(self, identity: Any, value: Any) -> None:
        self.identity, self.value = identity, value
        self.summary: Any = None  # of all that is not in a part
        self.parts: dict[Key, Any] = {}
        self.is_whole = False  # whether a change in a part counts as one of this object
        self.is_resource = False  # as a file or a communicator is, which no pickle can hold
        self.array: Any = None  # its shape and dtype, if it is one
        self.prefix: str | None = None  # of its variables' names, if it is a scope


@functools.lru_cache(maxsize=1024)
def _slots_of(kind: type) -> list[tuple[str, Any]]:
    own = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return [(n, it) for each in own for n, it in each.items() if type(it) is MemberDescriptorType]


def attributes_of(value: Any) -> dict[str, Any]:
    """Return what an instance holds, without running any of its code."""
    kind: Any = type(value)
    found = dict(object.__getattribute__(value, "__dict__")) if kind.__dictoffset__ else {}
    for name, slot in _slots_of(kind):
        with contextlib.suppress(AttributeError):  # an empty slot
            found[name] = slot.__get__(value)
    return found


def reached_from(roots: Iterable[Node]) -> list[Node]:
    """Return those nodes, and all that they lead to."""
    found = list(roots)
    seen = set(found)
    for node in found:
        fresh = {it for it in node.parts.values() if type(it) is Node} - seen
        found += fresh
        seen |= fresh
    return found


def cell_identity(code: CodeType, name: str) -> tuple[str, str]:
    """A frame does not show its cells, so a variable that closures share goes by its name."""
    return code.co_filename, name


def same_atoms(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and (a == b or (a != a and b != b)))


def spell(path: str, holder: Node, key: Key) -> str:
    """Return the expression for a part of the node at that path."""
    if isinstance(key, tuple):
        return f"{path}[{key[0]!r}]"
    if holder.prefix is not None:
        return holder.prefix + key.removeprefix(".")
    if key == ".__class__":
        return type(holder.value).__name__
    return path + key
