"""Letting PETSc start and end in one process, where it would wait for all of MPI.COMM_WORLD.

Its import starts it, and the process's exit ends it. Both are collective over the processes that
were launched or spawned together, of which some may be parked, gone or dead.
"""

import atexit
import ctypes
import os
import runpy
import sys
from importlib.machinery import PathFinder
from typing import Any

from dpm._base import mpi_library

_EXTENSION = "petsc4py.PETSc"


def _set_world_to_self(extension_file: str) -> None:
    mpi = mpi_library.load()
    world = ctypes.c_char.in_dll(ctypes.CDLL(extension_file), "PETSC_COMM_WORLD")
    ctypes.memmove(ctypes.byref(world), mpi._addressof(mpi.COMM_SELF), mpi._sizeof(mpi.Comm))


class _Finder:
    """Finds nothing, but hears of the imports that come just before PETSc starts."""

    has_acted = False

    @classmethod
    def find_spec(cls, name: str, path: Any, target: Any = None) -> None:
        if name in ("petsc4py.lib", _EXTENSION) and not cls.has_acted:
            # An import of petsc4py.lib would come back here.
            lib = runpy.run_path(os.path.join(path[0], "lib", "__init__.py"))
            spec = PathFinder.find_spec(_EXTENSION, [os.path.join(*lib["getPathArchPETSc"]())])
            if spec and spec.origin:
                _set_world_to_self(spec.origin)
                cls.has_acted = True


def start_alone() -> None:
    """Have a later start use COMM_SELF, unless the program gives it a communicator."""
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


def has_started_alone() -> bool:
    return _Finder.has_acted


def start_together() -> None:
    """Undo ``start_alone``."""
    if _Finder in sys.meta_path:
        sys.meta_path.remove(_Finder)


def end_alone() -> None:
    """All that remain of MPI.COMM_WORLD must call it."""
    start_alone()
    if (petsc := sys.modules.get(_EXTENSION)) and petsc.__file__:
        atexit.unregister(getattr(petsc, "_pre_finalize", print))  # it collects garbage together
        atexit.register(_set_world_to_self, petsc.__file__)
