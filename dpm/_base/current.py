"""The world that this process is computing in, if any."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from dpm._base import mpi_library

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm


class _World(Protocol):
    @property
    def comm(self) -> Intracomm: ...

    @property
    def rank(self) -> int: ...


world: _World | None = None
last_class: type | None = None  # of the last communicator that passed `resolve`


def resolve(comm: Intracomm | None) -> Intracomm:
    """Return ``comm``, or for None the current world's, or else ``MPI.COMM_WORLD``."""
    mpi = mpi_library.load()
    if comm is None:
        comm = mpi.COMM_WORLD if world is None else world.comm
    if not isinstance(comm, mpi.Comm):
        raise TypeError(f"comm must be an mpi4py intracommunicator, not {type(comm).__name__}")
    return comm  # type: ignore[no-any-return]


def handle_of(comm: Intracomm | None) -> int:
    """Return the Fortran handle of ``resolve(comm)``, faster."""
    global last_class
    if comm is None or type(comm) is not last_class:
        comm = resolve(comm)
        last_class = type(comm)
    return comm.py2f()
