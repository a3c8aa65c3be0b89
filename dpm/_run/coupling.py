"""Telling whether a run talks to processes outside it. It cannot then stop or go back alone."""

from __future__ import annotations

from types import BuiltinMethodType, MethodType, ModuleType
from typing import TYPE_CHECKING, Any

from dpm._base import mpi_library
from dpm._base.errors import UsageError
from dpm._fingerprint.nodes import ATOMS, attributes_of

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_METHODS = MethodType, BuiltinMethodType
_COUPLED = "its context= holds a communicator with processes that are outside the run's comm"
_STOP_ALL = "To stop all of the launch, send SIGTERM to `dpm run`"


def _reaches_outside(other: Any, comm: Intracomm) -> bool:
    if not other:  # COMM_NULL
        return False
    own, groups = comm.Get_group(), [other.Get_group()]
    if other.Is_inter():
        groups.append(other.Get_remote_group())
    ranks = [rank for group in groups for rank in group.Translate_ranks(None, own)]
    for group in (own, *groups):
        group.Free()
    return mpi_library.load().UNDEFINED in ranks


def is_coupled(context: Any, comm: Intracomm) -> bool:
    """Look through containers and attributes for such a communicator. Local."""
    pending, seen = [context], set[int]()
    while pending:
        value = pending.pop()
        if id(value) in seen or isinstance(value, (type, ModuleType)):
            continue
        seen.add(id(value))
        if isinstance(value, mpi_library.load().Comm) and _reaches_outside(value, comm):
            return True
        parts = [value.__self__] if type(value) in _METHODS else [*attributes_of(value).values()]
        if isinstance(value, (dict, list, tuple, set, frozenset)):
            parts += value.values() if isinstance(value, dict) else value
        pending += (part for part in parts if type(part) not in ATOMS)
    return False


def refuse(option: str) -> UsageError:
    return UsageError(
        f"this run cannot have {option}: {_COUPLED}, and those would not be saved or rolled back "
        "with it. Make the components one dpm.run, and split world.comm inside the function"
    )


def find_stop_obstacle(is_coupled: bool, stands_for_launch: bool) -> str | None:
    """``stands_for_launch`` says that a run on a part of the launch bears the name of all of it."""
    if is_coupled:
        return f"{_COUPLED}, and those would be left waiting. {_STOP_ALL}"
    if stands_for_launch:
        return (
            f"it runs on a part of MPI.COMM_WORLD, and the rest would go on. {_STOP_ALL}. To stop "
            "each run by itself, give each a name="
        )
    return None
