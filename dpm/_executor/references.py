"""What a pickle calls to find something that its receiver has already."""

import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

# In a caller, its classes that went by value, by id. They come back as that number, because a
# copy's methods would replace those of the class itself.
shipped_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()

# In a worker.
find_definition: Callable[[int], Any]


def definition(number: int) -> Any:
    return find_definition(number)  # noqa: F821 (the worker sets it)


def shipped_class(number: int) -> type:
    return shipped_classes[number]


class Surroundings:
    """Unpickling it lets a worker import what the caller can."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _adopt, (list(sys.path), list(sys.argv), os.getcwd())


def _adopt(path: list[str], argv: list[str], directory: str) -> None:
    sys.path[:], sys.argv[:] = path, argv
    sys.path_importer_cache.clear()  # a module may have been written since
    os.chdir(directory)
