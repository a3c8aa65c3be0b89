"""``dpm.handshake``: a communicator for each named group."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from dpm import _core
from dpm._base import checks, current, mpi_library
from dpm._base.errors import refusal

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm


def _encode(names: Iterable[str]) -> dict[str, bytes]:
    if isinstance(names, (str, bytes)):
        raise TypeError(f"names must be a list of strings, such as [{names!r}]")
    encoded = {checks.text(name, "each group's name"): name.encode() for name in names}
    if any("\0" in name for name in encoded):
        raise ValueError("a group's name cannot hold a null character")
    return encoded


def handshake(names: Iterable[str], comm: Intracomm | None = None) -> dict[str, Intracomm]:
    """Return a communicator for each group that this process names. Collective.

    The other processes may use any implementation of the DKRZ MPI handshake, version 1.
    """
    handle = current.handle_of(comm)
    try:
        encoded = _encode(names)
    except Exception as error:
        _core.handshake(handle, ())  # so that the others do not hang
        raise refusal(error) from None
    groups = _core.handshake(handle, tuple(encoded.values()))
    return dict(zip(encoded, map(mpi_library.wrap, groups), strict=True))
