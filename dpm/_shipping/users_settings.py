"""What the user's code sets in a library, as in ``Image.MAX_IMAGE_PIXELS = None``.

No code that is sent need name such a setting, since the library reads it. So the sources say where
to look, and the library's own attribute or getter gives the value.
"""

import ast
import contextlib
import functools
import importlib
import operator
import os
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from dpm._base import footprints
from dpm._fingerprint import sources
from dpm._fingerprint.nodes import ABSENT
from dpm._shipping import modules, places, scopes

_IMPORT = re.compile(r"(?:from +([\w.]+) +import|import) +(\([^)]*\)|[\w., ]+)")
_NAME = re.compile(r"([\w.]+)(?: +as +(\w+))?")
_STEP = r"""\.\w+|\[(?:"[^"\\\n]*"|'[^'\\\n]*'|\d+)\]"""
_CHAIN = rf"(?<![\w.])(\w+)((?:{_STEP})*)"
_USE = re.compile(rf"{_CHAIN}(?: *[-+*/|]?=(?!=)|(?=\.(?:update|append|add|register)\()|(\())")
_BY_NAME = re.compile(rf"""(?:setattr|patch\.object)\(\s*{_CHAIN}, *["'](\w+)["']""")
# What these hold belongs to one process, or travels as one of the interpreter's settings.
_OF_THE_PROCESS = frozenset(
    """asyncio decimal dpm logging mpi4py multiprocessing os pytest signal sys threading
    warnings""".split()  # noqa: SIM905
)


class Key(NamedTuple):
    module: str
    steps: places.Place
    getter: str | None  # if the last step is a function that sets it

    def __str__(self) -> str:
        return places.spell(self.module, self.steps)


def _split(steps: str) -> places.Place:
    each = re.findall(_STEP, steps)
    return tuple(it[1:] if it[0] == "." else tuple(ast.literal_eval(it)) for it in each)


@functools.lru_cache(maxsize=4096)
def _scan(source: bytes | str) -> tuple[dict[str, str], set[tuple[str, str, bool]]]:
    """Return what each imported name stands for, and each chain that is set or calls a setter."""
    text, names = os.fsdecode(source), {}
    for home, listed in _IMPORT.findall(text):
        for name, alias in _NAME.findall(listed):
            whole = f"{home}.{name}" if home else name if alias else name.partition(".")[0]
            names[alias or name.partition(".")[0]] = whole
    uses = {(name, f"{steps}.{last}", False) for name, steps, last in _BY_NAME.findall(text)}
    for name, steps, call in _USE.findall(text):
        if (name + steps).rpartition(".")[2].startswith("set") if call else steps:
            uses.add((name, steps, bool(call)))
    return names, uses


def _follow(holder: Any, steps: places.Place) -> Any:
    for step in steps:
        holder = holder[step[0]] if type(step) is tuple else getattr(holder, step)
    return holder


def _make_key(whole: str, steps: places.Place, is_call: bool) -> Key | None:
    module, *names = whole.split(".")
    steps = *names, *steps
    if module in _OF_THE_PROCESS or module not in sys.modules:
        return None
    while steps[1:] and scopes.is_module(inner := vars(sys.modules[module]).get(steps[0])):
        module, steps = inner.__name__, steps[1:]  # type: ignore[union-attr]
    origin = scopes.origin_of(sys.modules[module])
    if origin <= scopes.USERS:  # only a library's object may hide what was set from its pickle
        held = vars(sys.modules[module]).get(steps[0])
        if not (steps[1:] and footprints.can_change(held)) or places.parts_of(held) is not None:
            return None
    if not is_call:
        return Key(module, steps, None)
    # A platform's getter may start something, and each process has its own share of threads.
    if origin == scopes.PLATFORM or re.search("thread|worker|state|device", steps[-1], re.I):
        return None
    getters = (it + steps[-1].removeprefix("set") for it in ("get", "is"))
    holder = _follow(sys.modules[module], steps[:-1])
    return next((Key(module, steps, it) for it in getters if hasattr(holder, it)), None)


def read(key: Key) -> Any:
    try:
        holder, last = _follow(sys.modules[key.module], key.steps[:-1]), key.steps[-1]
        if key.getter:
            value = getattr(holder, key.getter)()
            return dict(value) if isinstance(value, Mapping) else value
        return vars(holder)[last] if isinstance(holder, type) else _follow(holder, (last,))
    except Exception:
        return ABSENT


def list_keys() -> Iterator[Key]:
    """A notebook's cells share their imports."""
    groups = [[it.version.source] for it in list(modules.imported.values())]
    for texts in [*groups, sources.beyond_modules().values()]:
        scans = list(map(_scan, texts))
        names = functools.reduce(operator.or_, (it for it, _ in scans), dict[str, str]())
        for name, steps, is_call in sorted(
            it for _, uses in scans for it in uses if it[0] in names
        ):
            with contextlib.suppress(Exception):
                if key := _make_key(names[name], _split(steps), is_call):
                    yield key


given: dict[Key, Any] = {}  # a receiver's, as they were when it had set them
displaced: dict[tuple[str, Any], Any] = {}  # the library's own, which a replacement may call


def find_displaced(module: str, name: str) -> Any:
    return displaced.get((module, name)) or getattr(importlib.import_module(module), name)


def write(key: Key, value: Any) -> None:
    holder, last = _follow(importlib.import_module(key.module), key.steps[:-1]), key.steps[-1]
    old = read(key)
    displaced.setdefault((key.module, *key.steps), old)
    with warnings.catch_warnings():  # the sender has had them
        warnings.simplefilter("ignore")
        if not key.getter:
            if type(old) is type(value) is dict:  # others may hold it
                old.update(value)
            elif type(old) is type(value) is list:
                old[:] = value
            else:
                (
                    operator.setitem(holder, *last, value)
                    if type(last) is tuple
                    else setattr(holder, last, value)
                )
        elif type(value) is dict:
            getattr(holder, last)(**{k: v for k, v in value.items() if repr(v) != repr(old.get(k))})
        elif repr(value) != repr(old):
            getattr(holder, last)(value)
    given[key] = repr(read(key))
