"""Hearing of each file that Python is about to write or remove for the user's code."""

import contextlib
import enum
import os
import stat
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

from dpm import _core
from dpm._base import user_files
from dpm._base.errors import PACKAGE_FOLDER


class Verb(enum.Enum):
    WRITE = "write"  # in place, or a file that must be new
    APPEND = "append to"
    EMPTY = "empty"
    REMOVE = "remove"  # or replace it, or give it another name
    REMOVE_TREE = "remove all in"


DESTRUCTIVE = Verb.EMPTY, Verb.REMOVE, Verb.REMOVE_TREE


class Act(NamedTuple):
    verb: Verb
    path: str  # absolute
    lines: list[tuple[str, int]]  # of the user's code, the innermost first
    is_logging: bool

    def __str__(self) -> str:
        filename, line = self.lines[0]
        return f"line {line} of {filename} would {self.verb.value} {os.path.relpath(self.path)}"


Listener = Callable[[Act], None]
listener: Listener | None = None


@contextlib.contextmanager
def listening(new: Listener | None) -> Iterator[None]:
    global listener
    earlier, listener = listener, new
    try:
        yield
    finally:
        listener = earlier


def _absolute(path: Any, folder_descriptor: Any = None) -> str:
    if isinstance(path, int):
        return os.path.realpath(f"/proc/self/fd/{path}")
    is_relative = isinstance(folder_descriptor, int) and folder_descriptor >= 0
    folder = f"/proc/self/fd/{folder_descriptor}" if is_relative else ""
    return os.path.realpath(os.path.join(folder, os.fsdecode(path)))


def _read(event: str, args: tuple[Any, ...]) -> list[tuple[Verb, str]]:
    if event == "open":
        if isinstance(args[0], int):  # it is open already
            return []
        verb = Verb.APPEND if args[2] & os.O_APPEND else Verb.WRITE
        return [(Verb.EMPTY if args[2] & os.O_TRUNC else verb, _absolute(args[0]))]
    if event == "os.truncate":
        return [(Verb.EMPTY, _absolute(args[0]))] if args[1] == 0 else []
    named = [(args[0], args[2]), (args[1], args[3])] if event == "os.rename" else [args[:2]]
    verb = Verb.REMOVE_TREE if event == "shutil.rmtree" else Verb.REMOVE
    # These act on a link itself, which loses nothing.
    return [(verb, _absolute(*it)) for it in named if not os.path.islink(it[0])]


def _is_output(path: str) -> bool:
    """Libraries keep their caches in hidden folders, and a device or a pipe holds nothing."""
    own = path.removeprefix(os.getcwd())
    if "/." in os.path.dirname(own) or "__pycache__" in own or "site-packages" in own:
        return False
    with contextlib.suppress(OSError):
        mode = os.stat(path).st_mode
        return stat.S_ISREG(mode) or stat.S_ISDIR(mode)
    return not path.startswith(("/dev/", "/proc/"))


def _find_callers(frame: FrameType | None) -> tuple[list[tuple[str, int]], bool]:
    """Return no lines if it is dpm that acts, or a library for its own ends."""
    lines, is_logging = list[tuple[str, int]](), False
    while frame:
        filename, module = frame.f_code.co_filename, str(frame.f_globals.get("__name__"))
        if filename.startswith(PACKAGE_FOLDER + os.sep) or module.startswith("importlib"):
            break
        if user_files.is_users_file(filename) and not filename.startswith("<frozen"):
            lines.append((filename, frame.f_lineno))
        elif not lines and module == "tempfile":
            break
        is_logging |= module.startswith("logging")
        frame = frame.f_back
    return lines, is_logging


def _hear(event: str, args: tuple[Any, ...]) -> None:
    if (hear := listener) is None:
        return
    lines, is_logging = _find_callers(sys._getframe().f_back)
    try:
        found = [it for it in _read(event, args) if _is_output(it[1])] if lines else []
    except (OSError, TypeError, ValueError):  # the call itself will say what is wrong
        return
    for verb, path in found:
        hear(Act(verb, path, lines, is_logging))


def start(first: Listener | None) -> None:
    global listener
    listener = first
    _core.audit_files(_hear)
