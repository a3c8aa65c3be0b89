"""A halo update that brings only a block's faces to the host.

For each axis in turn, the core updates the halo of a thinner array, which has only the layers
across that axis that are within the halo's width of some box's end.
"""

import functools

import numpy as np
from dpm import _core
from dpm._data.kinds.array import split
from dpm._data.kinds.array.block import Block
from dpm._data.kinds.array.split import Split


@functools.lru_cache(maxsize=256)
def _thin_out(whole: Split, axis: int) -> tuple[Split, list[slice]]:
    """Return the thinner array's split, and the runs of this rank's padded block that it has."""
    length, halo, periodic = whole.axes[axis]
    near = np.unique(np.unique(whole.boxes[:, axis])[:, None] + np.arange(-halo, halo))
    kept = near[(near >= 0) & (near < length)]
    boxes, axes = whole.boxes.copy(), list(whole.axes)
    boxes[:, axis], axes[axis] = np.searchsorted(kept, boxes[:, axis]), (len(kept), halo, periodic)
    side = whole.box[axis]
    own = near[(near >= side.start - halo) & (near < side.stop + halo)] - (side.start - halo)
    runs = np.split(own, np.flatnonzero(np.diff(own) > 1) + 1)
    thin = split.from_boxes(tuple(axes), boxes.tobytes(), whole.rank)
    return thin, [slice(int(run[0]), int(run[-1]) + 1) for run in runs]


def update_halo(job: _core.Job, block: Block, key: int) -> None:
    """Collective. A member whose block is on the host can take part too."""
    for axis, (_, halo, _) in enumerate(block.spec.axes):
        if not halo:
            continue
        thin, runs = _thin_out(block.split, axis)
        before = (slice(None),) * axis
        layers = np.empty(thin.padded_shape, block.spec.dtype)
        np.concatenate([block.read((*before, run, ...)) for run in runs], axis, out=layers)
        job.update_halo(thin.core, layers, block.spec.item_bytes, key)
        block.write_ghosts(axis, layers)
