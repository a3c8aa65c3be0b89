"""Working out which member gets which rows: in order by their number or cost, or by owner."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from dpm import _core
from dpm._base import mpi_library, tensors
from dpm._data.kinds.rows.share import Share
from numpy.typing import NDArray

Weights = NDArray[np.float64]


class Rule(NamedTuple):
    """The functions of a declaration, of which at most one is given."""

    weight: Callable[[Any], Any] | None = None
    owner: Callable[[Any], Any] | None = None


def _as_array(given: Any) -> NDArray[Any]:
    return tensors.as_array(given) if tensors.framework_of(given) else np.asarray(given)


def check_weights(name: str, given: Any, count: int, rank: int) -> Weights:
    weights, what = _as_array(given), f"weight= of rows {name!r} on rank {rank}"
    if weights.shape != (count,):
        raise ValueError(f"{what} must give one cost for each of {count} rows, not {weights.shape}")
    if count and weights.dtype.kind not in "biuf":
        raise TypeError(f"{what} must give real numbers, not {weights.dtype}")
    weights = np.ascontiguousarray(weights, np.float64)
    if count and not (weights.min() >= 0 and weights.max() < np.inf):
        row = np.flatnonzero(~((weights >= 0) & (weights < np.inf)))[0]
        problem = f"gave {weights[row]} for row {row}, but a cost must be finite and not negative"
        raise ValueError(f"{what} {problem}")
    return weights


def check_ranks(name: str, given: Any, count: int, rank: int, call: str) -> NDArray[np.int64]:
    """``call`` says what gave the ranks. The core checks their range."""
    ranks = _as_array(given)
    if ranks.shape != (count,):
        raise ValueError(
            f"{call} needs one destination for each of the {count} rows of {name!r} "
            f"on rank {rank}, not shape {ranks.shape}"
        )
    if count and ranks.dtype.kind not in "iu":
        raise TypeError(f"{call} needs integer destinations on rank {rank}, not {ranks.dtype}")
    return np.ascontiguousarray(ranks, np.int64)


def check_owners(name: str, ranks: NDArray[np.int64], rank: int, size: int) -> None:
    for row in np.flatnonzero((ranks < 0) | (ranks >= size))[:1]:
        raise ValueError(
            f"owner= of rows {name!r} on rank {rank} gave rank {ranks[row]} for row {row}, but the "
            f"ranks are 0 to {size - 1}"
        )


class Deal:
    """The range of the rows that each rank holds, and that each taker gets. Collective."""

    def __init__(self, comm: int, count: int, weights: Weights | None, takers: int) -> None:
        ranks = mpi_library.wrap(comm)
        self.held, self.dealt = np.empty((ranks.size, 2), np.int64), np.empty((takers, 2), np.int64)
        _core.deal(comm, count, weights, takers, self.held, self.dealt)
        self._own = self.held[ranks.rank]

    def count_moving(self) -> int:
        """Return the number of rows that change their rank, if the takers are the holders."""
        starts, stops = np.maximum(self.held, self.dealt), np.minimum(self.held, self.dealt)
        return int(self.held[-1, 1] - (stops[:, 1] - starts[:, 0]).clip(0).sum())

    def split(self, items: Share) -> Iterator[tuple[int, Share]]:
        """Give each taker that gets some of this rank's items, with those."""
        ranges = self.dealt.clip(*self._own) - self._own[0]
        for taker in np.flatnonzero(ranges[:, 1] > ranges[:, 0]).tolist():
            yield taker, items[slice(*ranges[taker])]
