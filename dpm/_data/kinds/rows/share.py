"""One member's share of some rows, and the type of its rows."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from dpm import _core
from dpm._base import checks, frameworks, mpi_library, tensors
from dpm._base.errors import refusal
from dpm._base.payloads import dumps_by_value, loads
from dpm._data import casts
from numpy.typing import NDArray

Share = Any  # a NumPy array, a tensor or a list
_HOME = "dpm tensor"  # in a dtype's metadata, the framework and the device type of such rows


@functools.lru_cache(maxsize=64)
def _marked(dtype: np.dtype[Any], home: str) -> np.dtype[Any]:
    return np.dtype(dtype, metadata={_HOME: home})


def _home_of(dtype: np.dtype[Any]) -> str:
    return str(dtype.metadata.get(_HOME, "")) if dtype.metadata else ""


def on_host(share: Share) -> NDArray[Any]:
    """Return contiguous rows, whose dtype says if they have come from a tensor."""
    if isinstance(share, np.ndarray) or not (kind := row_type(share)):
        return np.ascontiguousarray(share)
    return np.ascontiguousarray(tensors.download(share)).view(kind.dtype)


def at_home(share: Share, model: Share = None) -> Share:
    """Undo ``on_host``. A tensor goes to the model's device, or else to the current one."""
    if not (isinstance(share, np.ndarray) and (home := _home_of(share.dtype))):
        return share
    name, _, device_type = home.partition(" ")
    framework = frameworks.named(name)
    is_like = tensors.framework_of(model) is framework and getattr(model, "committed", True)
    items = share.view(share.dtype.descr if share.dtype.names else share.dtype.type)
    return framework.make(items, model.device if is_like else device_type)


class RowType(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def allocate(self, count: int) -> NDArray[Any]:
        return np.empty((count, *self.shape), self.dtype)


def row_type(share: Share) -> RowType | None:
    """None stands for a list."""
    if isinstance(share, np.ndarray):
        return RowType(share.shape[1:], share.dtype)
    if not (framework := tensors.framework_of(share)):
        return None
    home = f"{framework.name} {framework.device_type(share)}".strip()
    return RowType(tuple(share.shape[1:]), _marked(framework.dtype(share), home))


def label(name: str, share: Share) -> str:
    if not (kind := row_type(share)):
        return f"{name!r}, a list"
    home = _home_of(kind.dtype)
    return f"{name!r}, rows of shape {kind.shape} and {kind.dtype}{f' in {home}' if home else ''}"


def _is_untyped(share: Share) -> bool:
    """Whether it is what ``[]`` or ``np.array([])`` gives, and so says nothing of the rows."""
    is_bare = not len(share) and not tensors.framework_of(share)
    return is_bare and row_type(share) in (None, ((), np.dtype(float)))


def agree_on_type(job: _core.Job, call: str, name: str, share: Share) -> Share:
    """Return the share, which if it is empty takes the type of the others. Collective."""
    checks.agree(job, f"{call}({name!r})")
    own = (len(share) > 0, not _is_untyped(share)), dumps_by_value(row_type(share))
    _, pickled = max(mpi_library.wrap(job.inner).allgather(own), key=lambda offer: offer[0])
    if not len(share) and pickled != own[1]:
        kind = loads(pickled)
        share = at_home(kind.allocate(0), share) if kind else []
    checks.agree(job, f"{call}({label(name, share)})")
    return share


def check_share(name: str, share: Any, previous: Share | None = None) -> Share:
    if isinstance(share, list):
        return share
    if tensors.framework_of(share) and share.ndim:
        if tensors.is_tensor(share) and (
            share.requires_grad or not frameworks.TORCH.is_dense(share)
        ):
            problem = "must be a dense tensor that needs no gradient; use .detach() or .to_dense()"
            raise refusal(TypeError(f"rows {name!r} {problem}"))
        return share
    if type(share) is not np.ndarray or share.ndim == 0:
        raise refusal(
            TypeError(
                f"rows {name!r} must be a list, or a plain NumPy array with at least one axis "
                f"and no mask or unit, or a tensor, not {type(share).__name__}"
            )
        )
    if previous is not None and _is_untyped(share):
        kind = row_type(previous)
        return at_home(kind.allocate(0), previous) if kind else share
    if share.dtype is not getattr(previous, "dtype", None):
        casts.check_dtype(share.dtype, f"rows {name!r}")
    return share
