"""``dpm.rollup``: every rank's payload to a root, up a tree."""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from dpm import _core
from dpm._base import checks, current, payloads
from dpm._base.errors import MemberError, Timeout

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_BYTES, _PICKLED = 0, 1


class _Failure(NamedTuple):
    """Travels to the root in place of a payload."""

    rank: int
    text: str


def _pickle_or_failure(rank: int, make: Callable[[], Any]) -> bytes:
    try:
        return payloads.dumps(make())
    except Exception:
        return payloads.dumps(_Failure(rank, traceback.format_exc()))


def _combine_pickled(rank: int, combine: Callable[[Any, Any], Any], *pickled: bytes) -> bytes:
    def combined() -> Any:
        values = [payloads.loads(data) for data in pickled]
        failures = [value for value in values if isinstance(value, _Failure)]
        return failures[0] if failures else combine(*values)

    return _pickle_or_failure(rank, combined)


def _decode(flavour: int, data: bytes) -> Any:
    if flavour < 0:  # the core's mark for a rank whose combine gave no result
        rank = -1 - flavour
        raise MemberError(f"the rollup failed on rank {rank}: combine did not return", rank)
    value = payloads.loads(data)
    if isinstance(value, _Failure):
        raise MemberError(f"the rollup failed on rank {value.rank}:\n{value.text}", value.rank)
    return value


def rollup(
    payload: Any,
    comm: Intracomm | None = None,
    root: int = 0,
    combine: Callable[[Any, Any], Any] | None = None,
    fanout: int | None = None,
    timeout: float | None = None,
) -> Any:
    """Return every rank's payload in rank order on ``root``, and None elsewhere. Collective.

    With ``combine``, which must be associative, return ``combine(combine(p0, p1), p2)`` and so on.
    After ``timeout`` seconds the root raises ``Timeout``, whose ``missing`` lists the late ranks.
    """
    handle = current.handle_of(comm)
    if type(root) is not int:
        root = checks.integer(root, "root")
    children = 0 if fanout is None else checks.integer(fanout, "fanout", 1)
    if timeout is not None and not timeout >= 0:
        raise ValueError(f"timeout must be 0 or more seconds, not {timeout!r}")
    data, flavour, joining = payload, _BYTES, None
    if combine is not None or type(payload) is not bytes:
        rank = current.resolve(comm).rank
        data, flavour = _pickle_or_failure(rank, lambda: payload), _PICKLED
        if combine is not None:
            checks.function(combine, "combine")
            joining = functools.partial(_combine_pickled, rank, combine)
    seconds = -1.0 if timeout is None else timeout
    results = _core.rollup(handle, data, flavour, root, children, joining, seconds, _decode)
    if isinstance(results, tuple):
        raise Timeout(*results)
    return results[0] if results and joining else results
