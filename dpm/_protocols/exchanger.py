"""``dpm.Exchanger``: a reusable plan of sends and receives."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
from dpm import _core
from dpm._base import checks, current
from dpm._base.errors import Unwinding
from numpy.typing import NDArray

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm


def _peer(peer: int | None) -> int:
    return _core.ALL_PEERS if peer is None else checks.integer(peer, "the peer", 0)


class Side:
    """The sends or the receives of an exchanger. A ``peer`` of None stands for all."""

    def __init__(self, plan: _core.Exchanger, side: int) -> None:
        self._plan = plan
        self._side = side

    @property
    def peers(self) -> list[int]:
        """The ranks that have a buffer, in order."""
        peers, peer = [], -1
        while (peer := self._plan.next_peer(self._side, peer)) >= 0:
            peers.append(peer)
        return peers

    def buffer(self, peer: int) -> NDArray[np.uint8]:
        """Return the peer's bytes, uncopied. ``.view(dtype)`` gives them a type."""
        return self._plan.buffer(self._side, checks.integer(peer, "the peer", 0))

    def resize(self, peer: int, size: int) -> None:
        """Give the peer a buffer of ``size`` bytes: what fits of its old one, and then zeros."""
        size = checks.integer(size, "the size", 0, 2**62)
        self._plan.set(self._side, checks.integer(peer, "the peer", 0), size)

    def set(self, peer: int, data: NDArray[Any] | bytes | bytearray | memoryview) -> None:
        """Give the peer a buffer that holds a copy of an array or of bytes."""
        if isinstance(data, (bytes, bytearray, memoryview)):
            data = np.frombuffer(bytes(data), np.uint8)
        if not isinstance(data, np.ndarray) or data.dtype.hasobject:
            raise TypeError(
                f"set needs bytes or an array without objects, not {data!r:.60}; "
                "for an empty buffer, use resize(peer, size)"
            )
        self.resize(peer, data.nbytes)
        np.ndarray(data.shape, data.dtype, self.buffer(peer))[...] = data

    def clear(self, peer: int | None = None) -> None:
        """Take the buffer away."""
        self._plan.clear(self._side, _peer(peer))

    def discover(self) -> None:
        """Replace this side by what the other ranks have set on the opposite one. Collective."""
        self._plan.discover(self._side)

    def start(self, peer: int | None = None) -> None:
        """Start the message, which is then active until it is waited for or cancelled."""
        self._plan.start(self._side, _peer(peer))

    def wait(self, peer: int | None = None) -> None:
        """Wait for the message, if it is active."""
        self._plan.wait(self._side, _peer(peer))

    def wait_any(self, excluding: Iterable[int] = ()) -> int | None:
        """Wait for one active message, and return its peer; or None if there is none."""
        excluded = np.array([checks.integer(peer, "the peer") for peer in excluding], np.intc)
        peer = self._plan.wait_any(self._side, excluded, len(excluded))
        return None if peer < 0 else peer

    def is_active(self, peer: int | None = None) -> bool:
        """Whether the message, or any, is active."""
        return self._plan.is_active(self._side, _peer(peer))

    def cancel(self, peer: int | None = None) -> None:
        """Make the message inactive, on this rank alone. A cancelled send may still arrive."""
        self._plan.cancel(self._side, _peer(peer))


class Exchanger:
    """A plan of ``sends`` and ``receives``, either of which can be discovered from the other.

    Collective over ``comm``, as closing it is. With ``continuous``, each receive is posted again
    as it completes, into another buffer: an array from ``buffer`` keeps its message.
    """

    def __init__(
        self, comm: Intracomm | None = None, tag: int = 0, continuous: bool = False
    ) -> None:
        try:
            tag = checks.integer(tag, "tag")
        except (TypeError, ValueError):
            tag = -1  # The core refuses this on every rank, so that none hangs.
        self._plan = _core.create_exchanger(current.handle_of(comm), tag, continuous)
        self.sends = Side(self._plan, _core.SEND)
        self.receives = Side(self._plan, _core.RECEIVE)

    def __enter__(self) -> Exchanger:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: object) -> None:
        # After an error the other ranks may never come to close it. For a resize they all do.
        if kind is None or kind is Unwinding:
            self.close()

    def start(self) -> None:
        """Start all receives and all sends."""
        self._plan.start(_core.RECEIVE, _core.ALL_PEERS)
        self._plan.start(_core.SEND, _core.ALL_PEERS)

    def wait(self) -> None:
        """Wait for all receives and all sends."""
        self._plan.wait(_core.RECEIVE, _core.ALL_PEERS)
        self._plan.wait(_core.SEND, _core.ALL_PEERS)

    def cancel(self) -> None:
        """Cancel everything in step with the peers, so that nothing arrives later. Collective."""
        self._plan.cancel_together()

    def close(self) -> None:
        """Cancel everything, and free the exchanger. Collective. Views of buffers stay valid."""
        self._plan.free()
