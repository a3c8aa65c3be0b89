"""What dpm knows of the libraries' objects that are given to ``world.own``."""

import gc
import sys
from typing import Any

from dpm._base import footprints, mpi_library
from dpm._protocols.exchanger import Exchanger


def find_freeing_method(thing: Any) -> str | None:
    return next((name for name in ("free", "close", "destroy") if hasattr(thing, name)), None)


def may_wait_for_others(thing: Any) -> bool:
    """Whether freeing it is collective, as it is for PETSc's objects and h5py's parallel files."""
    mpi, is_h5pys = mpi_library.load(), type(thing).__module__.startswith("h5py")
    return (
        isinstance(thing, (mpi.Win, mpi.File, Exchanger))
        or find_freeing_method(thing) == "destroy"
        or (is_h5pys and bool(thing) and getattr(thing, "driver", None) == "mpio")
    )


def note_writing(things: list[Any], memory: Any) -> None:
    """dpm may have filled the memory of a PETSc vector, which must then forget its cached norms.

    Otherwise PETSc takes a new vector to be zero still, and skips work on it.
    """
    if not (petsc := sys.modules.get("petsc4py.PETSc")):
        return
    exporter = footprints.find_exporter(memory)
    if type(exporter).__name__ == "_Vec_buffer":
        memoryview(exporter).release()  # which calls VecRestoreArray, and so marks the vector
    elif isinstance(exporter, petsc.Vec):
        things = [*things, exporter]
    else:  # Nothing leads from an array to a vector that was made over it by createWithArray.
        things = gc.get_objects()
    for thing in things:
        if issubclass(type(thing), petsc.Vec) and thing:
            thing.stateIncrease()
