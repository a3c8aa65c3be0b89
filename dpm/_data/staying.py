"""Leaving in place a member's new block, where that lies in one run of its old block.

The old block is written to and partly given back, so nothing else may be able to see it.
"""

from typing import Any

from dpm import _core
from dpm._data.datum import Datum
from dpm._data.kinds.array.block import Block
from dpm._data.room import Pieces
from numpy.typing import NDArray

_LEAST_BYTES = 1 << 22  # of the new block; less is copied as fast


def find_part(block: Block, size: int, rank: int) -> NDArray[Any] | None:
    """Return the part of the block that can be that rank's in a world of that size."""
    array, old = block.spec, block.split
    if array.nbytes < _LEAST_BYTES * size or array.has_boxes or type(block) is not Block:
        return None
    if rank < 0 or old.is_empty or (new := array.even(size, rank)).is_empty:
        return None
    sides = list(zip(old.box, new.box, new.padded_shape, strict=True))
    if any(wanted.start < held.start or wanted.stop > held.stop for held, wanted, _ in sides):
        return None
    starts = ((wanted.start - held.start, length) for held, wanted, length in sides)
    part = block.padded[tuple(slice(start, start + length) for start, length in starts)]
    return part if part.flags.c_contiguous else None


def choose(blocks: dict[str, Any], data: list[Datum], size: int, rank: int) -> Pieces:
    """Return the memory of the new blocks that stay. ``data`` has the old ones, packed."""
    pieces = {}
    for datum in data:
        if datum[0] != _core.ARRAY or (name := datum[2]) not in blocks:
            continue
        if find_part(blocks[name], size, rank) is None or blocks[name].padded is not datum[3]:
            continue
        array, split = blocks[name].spec, blocks[name].split
        blocks[name] = None
        is_unseen = _core.is_sole_holder(datum, 3)
        blocks[name] = Block(array, split, datum[3])
        if is_unseen and (part := find_part(blocks[name], size, rank)) is not None:
            pieces[name] = part
    return pieces
