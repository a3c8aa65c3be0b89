"""Hearing of each file that Python is about to read, write or remove for the user's code."""

import contextlib
import enum
import os
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

from dpm import _core
from dpm._base import user_files
from dpm._base.errors import PACKAGE_FOLDER


class Verb(enum.Enum):
    READ = "read"
    LIST = "look into"  # a folder
    QUERY = "query"  # a database, with the right to change it
    WRITE = "write"  # in place, or a file that must be new
    UPDATE = "change"  # in place, with the right to read it
    APPEND = "append to"
    EMPTY = "empty"
    REPLACE = "replace"
    REMOVE = "remove"  # or give it another name
    REMOVE_TREE = "remove all in"


READING = Verb.READ, Verb.LIST, Verb.QUERY
DESTRUCTIVE = Verb.EMPTY, Verb.REPLACE, Verb.REMOVE, Verb.REMOVE_TREE
NAMINGS = "os.mkdir", "os.rmdir", "os.link", "os.symlink"  # which lose no data
OWN_FOLDER = ".dpm-files-"  # begins the name of each that world.keep_files makes
_LISTINGS = "os.listdir", "os.scandir"
_POOL = "concurrent.futures.thread", "_worker"
_SYSTEMS = "/etc/", "/proc/", "/run/", "/sys/", "/usr/lib", "/usr/share/", f"{sys.base_prefix}/lib/"


class Act(NamedTuple):
    verb: Verb
    path: str  # absolute
    lines: list[tuple[str, int]]  # of the user's code, the innermost first
    is_logging: bool
    is_copying: bool  # or showing a source, so that what is read does not reach the program
    name: str  # as the path, but for a reading with its links left as they are
    target: str | None = None  # the new path of what is renamed

    def __str__(self) -> str:
        filename, line = self.lines[0]
        return f"line {line} of {filename} would {self.verb.value} {os.path.relpath(self.name)}"


Listener = Callable[[Act], None]
listener: Listener | None = None
_wants_reads: Callable[[], bool] = bool
_lock = threading.RLock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Keep the program's other threads out of the listener. Never wait for a member within this."""
    with _lock:
        yield


@contextlib.contextmanager
def listening(new: Listener | None, wants_reads: Callable[[], bool] = bool) -> Iterator[None]:
    global listener, _wants_reads
    earlier, listener, _wants_reads = (listener, _wants_reads), new, wants_reads
    try:
        yield
    finally:
        listener, _wants_reads = earlier


def _absolute(path: Any, folder_descriptor: Any = None) -> str:
    if isinstance(path, int):
        return os.path.realpath(f"/proc/self/fd/{path}")
    is_relative = isinstance(folder_descriptor, int) and folder_descriptor >= 0
    folder = f"/proc/self/fd/{folder_descriptor}" if is_relative else ""
    return os.path.realpath(os.path.join(folder, os.fsdecode(path)))


def _is_reading(event: str, args: tuple[Any, ...]) -> bool:
    return event in _LISTINGS or (event == "open" and args[2] & os.O_ACCMODE == os.O_RDONLY)


def _parse(event: str, args: tuple[Any, ...]) -> list[tuple[Verb, str]]:
    if event == "os.chdir" or event in NAMINGS:
        return []
    if event == "open":
        if isinstance(args[0], int):  # it is open already
            return []
        if _is_reading(event, args):
            path = _absolute(args[0])
            return [] if path.startswith(_SYSTEMS) or os.path.isdir(path) else [(Verb.READ, path)]
        verb = Verb.UPDATE if args[2] & os.O_RDWR else Verb.WRITE
        verb = Verb.APPEND if args[2] & os.O_APPEND else verb
        return [(Verb.EMPTY if args[2] & os.O_TRUNC else verb, _absolute(args[0]))]
    if event in _LISTINGS:
        return [(Verb.LIST, _absolute(args[0]))]
    if event == "sqlite3.connect":
        path = _absolute(os.fsdecode(args[0]).removeprefix("file:").partition("?")[0])
        return [] if os.path.isdir(path) else [(Verb.QUERY, path)]
    if event == "os.truncate":
        return [(Verb.EMPTY, _absolute(args[0]))] if args[1] == 0 else []
    named = {Verb.REMOVE_TREE if event == "shutil.rmtree" else Verb.REMOVE: args[:2]}
    if event == "os.rename":
        named = {Verb.REMOVE: args[0::2], Verb.REPLACE: args[1::2]}
    # These act on a link itself, which loses nothing.
    return [(verb, _absolute(*it)) for verb, it in named.items() if not os.path.islink(it[0])]


def _is_users(path: str) -> bool:
    """Libraries keep their caches in hidden folders, and a device or a pipe holds nothing."""
    if OWN_FOLDER in path:
        return False
    own = path.removeprefix(os.getcwd())
    if "/." in os.path.dirname(own) or "__pycache__" in own or "site-packages" in own:
        return False
    with contextlib.suppress(OSError):
        mode = os.stat(path).st_mode
        return stat.S_ISREG(mode) or stat.S_ISDIR(mode)
    return not path.startswith(("/dev/", "/proc/"))


def list_changes(event: str, args: tuple[Any, ...]) -> list[tuple[Verb, str]]:
    """Return the changes to the user's files that an audit event stands for."""
    with contextlib.suppress(OSError, TypeError, ValueError):
        if not _is_reading(event, args):
            return [it for it in _parse(event, args) if _is_users(it[1])]
    return []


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
        elif not lines and (module, frame.f_code.co_name) == _POOL:  # as by submit(np.load, path)
            return _find_callers(sys._current_frames().get(threading.main_thread().ident or 0))
        is_logging |= module.startswith("logging")
        frame = frame.f_back
    return lines, is_logging


def _hear(event: str, args: tuple[Any, ...]) -> None:
    if (hear := listener) is None:
        return
    if _is_reading(event, args) and not _wants_reads():
        return
    lines, is_logging = _find_callers(caller := sys._getframe().f_back)
    is_copying = caller is not None and caller.f_globals.get("__name__") in ("shutil", "tokenize")
    try:
        found = [it for it in _parse(event, args) if _is_users(it[1])] if lines else []
    except (OSError, TypeError, ValueError):  # the call itself will say what is wrong
        return
    for verb, path in found:
        name = os.path.abspath(os.fsdecode(args[0])) if verb is Verb.READ else path
        target = _absolute(*args[1::2]) if (event, verb) == ("os.rename", Verb.REMOVE) else None
        with _lock:
            hear(Act(verb, path, lines, is_logging, is_copying, name, target))


def start(first: Listener | None) -> None:
    global listener
    listener = first
    _core.audit_files(_hear)
