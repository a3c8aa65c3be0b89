"""``world.array`` itself: making an array, or finding the one that has come here.

An array that comes to an entry may be declared there in another layout, and then moves into it.

An entry also repeats the declaration of an array that the job has since dropped and declared anew,
with another shape. The present array is then set aside, until the entry repeats the drop too.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from dpm._base import checks, mpi_library
from dpm._base.errors import UsageError, printable, refusal
from dpm._data.kind import Scope
from dpm._data.kinds.array import spec, split
from dpm._data.kinds.array.block import Block
from dpm._data.kinds.array.blocks import Blocks
from dpm._data.kinds.array.buffers import find_dtype, in_buffer
from dpm._data.kinds.array.handle import Array
from dpm._data.kinds.array.spec import Layout, Spec


def _find_split(scope: Scope, name: str, array: Spec, box: split.Boxes | None) -> split.Split:
    if box is None:
        return array.even(scope.size, scope.rank)
    boxes = np.empty((scope.size, *box.shape), np.int64)
    mpi_library.wrap(scope.job.inner).Allgather(box, boxes)
    try:
        return split.from_boxes(array.axes, boxes.tobytes(), scope.rank)
    except ValueError as error:
        raise refusal(ValueError(f"array {name!r} cannot be split so: {error}")) from None


def fits(block: Block, array: Spec) -> bool:
    return (block.spec.shape, block.spec.dtype) == (array.shape, array.dtype)


def is_reshaped(scope: Scope, name: Any, layout: Layout) -> bool:
    """Whether there is an array of that name, and it was declared otherwise."""
    try:
        return bool(scope.data[Blocks][name].spec.fields != spec.parse(name, layout).fields)
    except (KeyError, TypeError, ValueError):
        return False


def _find_known(scope: Scope, name: str, array: Spec) -> Block | None:
    """Return the block whose items the declaration is to have, if there is one."""
    blocks: Blocks = scope.data[Blocks]
    if name in blocks.set_aside and fits(blocks.set_aside[name][0], array):
        blocks.drop(name, is_replayed=True)  # the drop itself was in code that is not run again
        scope.forget({(Blocks.noun, name)})
    if name not in blocks:
        return None
    known, is_declared = blocks.present(name), scope.has_handle(Blocks.noun, name)
    if known.spec.fields == array.fields or (fits(known, array) and not is_declared):
        return known
    problem = f"array {name!r} was declared as ({known.spec}), but now as ({array})"
    error = refusal((scope.explain_mismatch or ValueError)(problem))
    if is_declared or not scope.may_repeat_drop(name):
        raise error
    blocks.set_aside[name] = blocks.pop(name), error
    return None


def move_into(scope: Scope, known: Block, block: Block) -> None:
    known = known.on_host()
    if block.is_on_device:
        if known.split.fields != block.split.fields:
            move_into(scope, known, known := Block(block.spec, block.split))
        block.write(known.padded, [0] * known.padded.ndim)
        return
    if known.split.fields == block.split.fields:
        np.copyto(block.padded, known.padded)
        return
    if np.may_share_memory(known.padded, block.padded):
        known = known.copy()
    block.clear_ghosts()  # the old layout may have fewer
    move = block.spec.item_bytes, known.split.core, known.padded, block.split.core, block.padded
    scope.note_move(scope.job.move_arrays([move]))


def declare(
    scope: Scope, name: Any, layout: Layout, init: Any, box: Any, source: Any, sizes: Iterable[int]
) -> Array:
    """``source`` is the ``buffer=``, and ``sizes`` are those scheduled."""
    job, blocks = scope.job, scope.data[Blocks]
    is_known = isinstance(name, str) and name in blocks
    if is_known and box is None and source is None:  # then nothing needs to be agreed
        known = blocks[name].spec
        try:
            if spec.parse(name, layout).fields == known.fields:
                return scope.handle(Blocks.noun, name, Array)
        except (TypeError, ValueError) as error:
            raise refusal(error) from None
    buffer = source() if callable(source) else source

    def parse() -> tuple[Spec, split.Boxes | None]:
        dtype = (
            layout.dtype
            if box is None and source is None
            else find_dtype(name, layout.dtype, buffer)
        )
        array = spec.parse(checks.text(name, "an array's name"), layout._replace(dtype=dtype))
        if init is not None:
            checks.function(init, f"init of array {name!r}")
        array.check_halo(name, max([scope.size, *sizes]))
        if source is not None and (Blocks.noun, name) in scope.borrowed:
            raise UsageError(
                f"array {name!r} outlasts this call, so it cannot live in a buffer of the call's. "
                "Copy to and from its .local, or declare the buffer in set-up code"
            )
        return array, None if box is None else spec.parse_box(name, array, box, scope.rank)

    array, own_box = checks.checked(job, "array", parse)
    # A member with an empty box may go without a buffer, since boxes are agreed at every entry.
    checks.agree(
        job, f"array({name!r}, {array}{', buffer=...' * (source is not None and box is None)})"
    )
    boxes, old = _find_split(scope, name, array, own_box), _find_known(scope, name, array)
    stays = source is None and old is not None and old.split.fields == boxes.fields

    def make_block() -> Block:
        if source is not None:
            return in_buffer(name, array, boxes, buffer)
        if old and stays and old.spec.fields == array.fields:
            return old  # which may live in a tensor
        return Block(array, boxes, old.padded if old and stays else None)

    block = checks.checked(job, "array", make_block)
    call = printable(f"array({name!r})")
    is_on_devices = job.agree(call, checks.digest(call.encode()), block.is_on_device)
    (blocks.on_devices.add if is_on_devices else blocks.on_devices.discard)(name)
    if old is None:
        zeros = np.broadcast_to(np.zeros((), array.dtype), tuple(block.local.shape))
        values = init(*block.ends) if init else zeros
        if init or source is None:
            checks.checked(job, "init", lambda: block.fill(name, values))
        checks.agree(job, f"init({name!r})")
    with scope.rearranging(blocks, name):
        if stays:
            blocks[name] = block
        else:
            if old is not None:
                move_into(scope, old, block)
            blocks.put(name, block, source, buffer)
    if old is not None and old.spec.most_members != array.most_members:
        scope.note_data()
    blocks.register(job, name, array)
    handle = scope.handle(Blocks.noun, name, Array)
    if boxes.has_halo and (old is None or old.split.fields == boxes.fields):  # a move fills them
        handle.update_halo()
    return handle
