"""Which imports a process may make before it enters the function, and making them.

Those are the function's leading imports of libraries, and those that a member's libraries have made
by themselves. Nothing of the user's runs early, and nothing that may call MPI runs alone.
"""

import contextlib
import ctypes
import dis
import functools
import importlib.util
import os
import sys
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from importlib.machinery import EXTENSION_SUFFIXES
from types import CodeType, FrameType
from typing import Any

from dpm._base import mpi_library
from dpm._base.user_files import file_of, is_users, is_users_file

_NOTE_BYTES = 1 << 14
_CONSTANTS = "LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT"
_INERT = {"RESUME", "NOP", "EXTENDED_ARG", "MAKE_CELL", "COPY_FREE_VARS", "POP_TOP", "SWAP"}
_INERT |= {"ROT_TWO", "IMPORT_FROM", "STORE_FAST", "STORE_DEREF", "STORE_GLOBAL", "STORE_NAME"}

# A line for each import that may be repeated: the importer, the module, and a digest of the
# surroundings. Lines are only added, so a spawn's thread can send them at any moment.
notes = bytearray(_NOTE_BYTES)


def _is_library(name: str) -> bool:
    spec = importlib.util.find_spec(name.partition(".")[0])
    places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    return bool(places) and not any(it and os.sep in it and is_users_file(it) for it in places)


def list_leading(fn: Any) -> Iterator[tuple[str, Any, int]]:
    """Give the module, the names and the level of each import that begins a function or a code."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    constants: list[Any] = []
    code = fn if isinstance(fn, CodeType) else getattr(fn, "__code__", None)
    for instruction in dis.get_instructions(code) if isinstance(code, CodeType) else ():
        if instruction.opname in _CONSTANTS:
            constants.append(instruction.argval)
        elif instruction.opname == "IMPORT_NAME":
            yield instruction.argval, constants[-1], constants[-2]
        elif instruction.opname not in _INERT:
            return


def import_leading(fn: Any) -> None:
    """Import the libraries with which the function's body begins. Collective, as they may be."""
    with contextlib.suppress(Exception):  # the function will meet it too, and may handle it
        for module, names, level in list_leading(fn):
            if level or not _is_library(module):
                return
            __import__(module, fromlist=names)


def read_lines(buffer: bytes | bytearray) -> list[str]:
    return buffer.partition(b"\0")[0].decode(errors="replace").split("\n")[:-1]


def add_line(line: str) -> None:
    start, text = notes.find(0), f"{line}\n".encode()
    if start + len(text) < len(notes) and line not in read_lines(notes):
        notes[start : start + len(text)] = text


def _may_call_mpi(module: Any) -> bool:
    mpi, file = mpi_library.load(), file_of(module)
    if file is None:
        return False
    if str(file).endswith(tuple(EXTENSION_SUFFIXES)):
        return hasattr(ctypes.CDLL(file), "MPI_Init")
    values = list(object.__getattribute__(module, "__dict__").values())
    return any(it is mpi or type(it) is mpi.Intracomm for it in values)


def _list_surroundings() -> set[tuple[str, str]]:
    return {*os.environ.items(), *(("", it) for it in sys.path)}


def digest_of(changes: set[tuple[str, str]]) -> str:
    return str(zlib.crc32(ascii(sorted(changes)).encode()))


@dataclass
class _Import:
    """An outermost one."""

    name: str
    importer: str
    digest: str
    frame_id: int
    started: float
    seconds: float = 0.0
    modules: list[str] = field(default_factory=list)


class Imports:
    """Follows the main thread's imports during a run, as a finder that finds nothing."""

    def __init__(self) -> None:
        self._surroundings, self._main = _list_surroundings(), threading.get_ident()
        self._unjudged: list[_Import] = []
        self._meanwhile: Callable[[], None] | None = None
        self._has_diverged = False  # from what a process that repeats the notes can have
        self.seconds = 0.0  # that the noted imports have taken

    def _digest(self) -> str:
        """An import may read a variable that the function has set just before it."""
        return digest_of(_list_surroundings() ^ self._surroundings)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if threading.get_ident() != self._main:
            return
        if self._meanwhile:
            self._meanwhile()
        elif not self._has_diverged:
            self._note(name, sys._getframe())

    def _note(self, name: str, frame: FrameType | None) -> None:
        outermost = importer = None
        while frame:
            if frame.f_code.co_name == "_find_and_load":
                outermost, importer = frame, None
            elif importer is None and "importlib" not in frame.f_code.co_filename:
                importer = frame.f_globals.get("__name__")
            frame = frame.f_back
        if outermost is None:
            return  # a look for a module, which imports nothing
        key, now = (outermost.f_locals["name"], id(outermost)), time.perf_counter()
        if not self._unjudged or key != (self._unjudged[-1].name, self._unjudged[-1].frame_id):
            self._unjudged.append(_Import(key[0], str(importer), self._digest(), key[1], now))
        self._unjudged[-1].modules.append(name)
        self._unjudged[-1].seconds = now - self._unjudged[-1].started

    def judge(self) -> None:
        """Add to the notes the imports so far that another process can safely repeat."""
        unjudged, self._unjudged = self._unjudged, []
        for it in unjudged:
            if self._has_diverged or it.name not in sys.modules or it.importer.startswith("dpm."):
                continue
            names = [name for name in it.modules if name in sys.modules]
            if not any(map(is_users, [it.importer, *names])) and not any(
                _may_call_mpi(sys.modules[name]) for name in names
            ):
                add_line(f"{it.importer} {it.name} {it.digest}")
                self.seconds += it.seconds
            else:  # later imports might bring these with them
                roots = {name.partition(".")[0] for name in names if not is_users(name)}
                self._has_diverged = not roots <= sys.stdlib_module_names

    def repeat(self, line: str, meanwhile: Callable[[], None] = lambda: None) -> None:
        """Make a noted import, and call ``meanwhile`` before each module of it."""
        importer, name, digest = line.split()
        if name in sys.modules or importer not in sys.modules or digest != self._digest():
            return
        self._meanwhile = meanwhile
        try:
            with contextlib.suppress(Exception):  # the function will meet it too
                importlib.import_module(name)
        finally:
            self._meanwhile = None
