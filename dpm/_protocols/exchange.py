"""``dpm.exchange``: each rank knows only whom it sends to."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from dpm import _core
from dpm._base import current

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_AUTO = _core.METHOD_AUTO
_METHODS = {"auto": _AUTO, "dense": _core.METHOD_DENSE, "nbx": _core.METHOD_NBX}


def exchange(
    payloads: Mapping[int, Any], comm: Intracomm | None = None, method: str = "auto"
) -> dict[int, Any]:
    """Send ``{destination: payload}`` and return ``{source: payload}``, in rank order.

    Collective. Arrays arrive as arrays and bytes as bytes; other objects are pickled.
    ``method`` is "dense", "nbx" or "auto", and must be the same on all ranks.
    """
    if method == "auto" and type(payloads) is dict:
        if comm is not None and type(comm) is current.last_class:  # the call would take a twentieth
            return _core.exchange(payloads, comm.py2f(), _AUTO)
        return _core.exchange(payloads, current.handle_of(comm), _AUTO)
    if method not in _METHODS:
        raise ValueError(f"method must be 'auto', 'dense' or 'nbx', not {method!r}")
    if type(payloads) is not dict and isinstance(payloads, Mapping):
        payloads = dict(payloads)
    return _core.exchange(payloads, current.handle_of(comm), _METHODS[method])
