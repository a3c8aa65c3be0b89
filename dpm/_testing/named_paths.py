"""Finding the absolute paths that a function holds, in its code, closure, globals or arguments."""

import collections
import gc
import os
from pathlib import PurePath
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from dpm._base.user_files import file_of, is_users, is_users_file

_MOST_VALUES = 200_000
_HOLDERS = "argparse", "functools", "types"  # the modules of Namespace, partial, SimpleNamespace


def _names_in(code: CodeType) -> list[str]:
    inner = (it for it in code.co_consts if isinstance(it, CodeType))
    return [*code.co_names, *(name for it in inner for name in _names_in(it))]


def _find_parts(value: Any) -> list[Any]:
    if isinstance(value, FunctionType):
        if not is_users_file(value.__code__.co_filename):
            return [value.__closure__]
        names = _names_in(value.__code__)
        used = [value.__globals__.get(name) for name in names]
        modules = [it for it in used if is_users_file(file_of(it))]
        used += [vars(module).get(name) for module in modules for name in names]
        return [value.__code__, value.__closure__, value.__defaults__, value.__kwdefaults__, *used]
    if isinstance(value, CodeType):
        return list(value.co_consts)
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, type):
        return [*vars(value).values(), *value.__bases__] if is_users(value.__module__) else []
    # A library's object may lead anywhere, as to the folder of a test session or of its own files.
    home = type(value).__module__
    is_data = isinstance(value, (tuple, list, dict, set, CellType)) or home in _HOLDERS
    return gc.get_referents(value) if is_data or is_users(home) else []


def find(value: Any) -> set[str]:
    found, seen, pending = set(), dict[int, Any](), collections.deque([value])
    while pending and len(seen) < _MOST_VALUES:
        if id(value := pending.popleft()) in seen:
            continue
        seen[id(value)] = value
        if not isinstance(value, (str, PurePath)):
            pending += _find_parts(value)
        elif (path := os.fspath(value)).startswith(os.sep) and path.isprintable():
            found.add(path)
    return found
