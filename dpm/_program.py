"""What every process of a run executes, and how a newcomer gets it."""

from __future__ import annotations

import contextlib
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from . import _newcomer, _payloads

# The interpreter and the loader read these before a newcomer can be told anything.
_EARLY_VARIABLES = ("PYTHON", "LD_LIBRARY_PATH", "LD_PRELOAD", "LANG", "LC_")


class Program(NamedTuple):
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    result_to_all: bool
    progress: bool


def read_only(value: Any) -> Any:
    """Guard an array argument: a change to it would reach some members and not others."""
    if not isinstance(value, np.ndarray):
        return value
    view = value.view()
    view.flags.writeable = False
    return view


def newcomer_command() -> tuple[bytes, ...]:
    early = [f"{k}={v}" for k, v in os.environ.items() if k.startswith(_EARLY_VARIABLES)]
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    start = "import sys; sys.path.insert(0, sys.argv[1]); from dpm._newcomer import main; main()"
    home = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    words = ["/usr/bin/env", *early, sys.executable, *flags, "-c", start, home]
    return tuple(map(os.fsencode, words))


@contextlib.contextmanager
def _by_value_unless_importable(name: str) -> Iterator[None]:
    """Cover a module that was loaded from a file off ``sys.path``, as pytest can do."""
    module = sys.modules.get(name)
    top = getattr(module, "__name__", "__main__").partition(".")[0]
    finders = [f for f in sys.meta_path if hasattr(f, "find_spec")]
    registered = name in cloudpickle.list_registry_pickle_by_value()
    if registered or top == "__main__" or any(finder.find_spec(top, None) for finder in finders):
        yield
        return
    cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        cloudpickle.unregister_pickle_by_value(module)


def greeting(program: Program, main_names: dict[str, Any]) -> tuple[NDArray[np.uint8], ...]:
    """Pack the owner's surroundings, then the program, then its arrays, uncopied."""
    buffers: list[pickle.PickleBuffer] = []
    problem, pickled = None, b""
    try:
        with contextlib.ExitStack() as stack:
            functions = filter(callable, (program.fn, *program.args))
            for name in {getattr(fn, "__module__", "__main__") for fn in functions}:
                stack.enter_context(_by_value_unless_importable(name))
            pickled = _payloads.dumps_by_value((program, main_names), buffers)
    except Exception as error:  # this matters only if a spawn is needed
        buffers.clear()
        problem = (
            "The function, with its arguments and the globals that it uses, cannot be pickled "
            f"for a new process: {type(error).__name__}: {error}"
        )
    parts: list[Any] = [
        _newcomer.describe_surroundings(problem),
        pickled,
        *(b.raw() for b in buffers),
    ]
    return tuple(np.frombuffer(part, np.uint8) for part in parts)
