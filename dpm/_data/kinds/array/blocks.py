"""All of one member's arrays, as a kind of declared data."""

from __future__ import annotations

import itertools
import math
import mmap
from typing import Any

import numpy as np
from dpm import _core
from dpm._base import checks
from dpm._data import parts
from dpm._data.kind import Kind, Outbox
from dpm._data.kinds.array import files, spec, split
from dpm._data.kinds.array.block import Block, in_buffer
from dpm._data.kinds.array.spec import Spec
from dpm._fingerprint import digests
from numpy.typing import NDArray

_LARGE_BYTES = 1 << 18

_Form = tuple[bytes, bytes | None]  # a pickled spec, and the boxes if the members have chosen them
_Introduction = list[tuple[_Form, list[str]]]  # all names in order, in runs that have one form


def _form_of(block: Block) -> _Form:
    return block.spec.pickled, block.split.fields[1] if block.spec.has_boxes else None


class Blocks(Kind[Block]):
    """This member's block of each array. ``bound`` has the ``buffer=`` of those that have one."""

    noun, has_npy_files, must_be_saved = "array", True, True

    def __init__(self) -> None:
        super().__init__()
        self.halo_keys: dict[str, int] = {}  # tell the arrays' halo messages apart
        self.set_aside: dict[str, tuple[Block, Exception]] = {}  # see declaration.py
        self._buffers: dict[str, Any] = {}  # the caller's arrays in which blocks now live
        self._arriving: _Introduction = []  # on a joiner, until the move
        self._room: dict[str, NDArray[Any]] = {}  # touched memory, until a load or a move

    def present(self, name: str) -> Block:
        """Return the block, after asking for its buffer if a function gives that."""
        if name in self._buffers and callable(source := self.bound[name]):
            self._live_in(name, source())
        return self[name]

    def _live_in(self, name: str, buffer: Any) -> None:
        if name not in self._buffers or buffer is not self._buffers[name]:
            self[name] = in_buffer(name, self[name].spec, self[name].split, buffer)
            self._buffers[name] = buffer

    def put(self, name: str, block: Block, source: Any = None, buffer: Any = None) -> None:
        """Set the block, which lives in ``buffer`` if ``buffer=`` gave a ``source`` for that."""
        self[name] = block
        if source is None:
            self.bound.pop(name, None)
            self._buffers.pop(name, None)
        else:
            self.bound[name], self._buffers[name] = source, buffer

    def keep_only(self, names: set[str]) -> None:
        super().keep_only(names)
        self._buffers = {name: it for name, it in self._buffers.items() if name in names}

    def drop(self, name: str, is_replayed: bool) -> None:
        if name in self.set_aside:
            self.put(name, self.set_aside.pop(name)[0])
        elif is_replayed and name in self.bound:
            self.put(name, self.present(name).copy())
        else:
            super().drop(name, is_replayed)

    def enter(self, job: _core.Job) -> None:
        self._return_to_buffers()
        for name, block in self.items():
            self.register(job, name, block.spec)

    def register(self, job: _core.Job, name: str, array: Spec) -> None:
        self.halo_keys.setdefault(name, len(self.halo_keys))
        if array.most_members is not None and array.most_members < 2**31:
            reason = f"the halo of array {name!r:.100} would be wider than a block"
            job.limit_size(array.most_members, reason)

    def _return_to_buffers(self) -> None:
        """The function goes on after all, as a cluster's does after an error."""
        for name in self.bound.keys() - self._buffers.keys():
            source = self.bound[name]
            self._live_in(name, source() if callable(source) else source)

    def collect(self, job: _core.Job, is_for_move: bool) -> None:
        self._return_to_buffers()
        for name in self.bound:
            self.present(name)

    def detach(self) -> None:
        while self._buffers:
            name, _ = self._buffers.popitem()
            self[name] = self[name].copy()

    def unbind(self) -> None:
        super().unbind()
        self._buffers.clear()
        self.halo_keys.clear()

    def rebind(self, earlier: dict[str, Any]) -> None:
        """A job cannot bind a buffer to such an array."""

    def checksum(self, name: str) -> int:
        return digests.of_array(self.present(name).local)

    def gather(self, job: _core.Job, name: str, root: Any) -> NDArray[Any] | None:
        block = self.present(name)
        shape, dtype = block.spec.shape, block.spec.dtype

        def make_room() -> NDArray[Any] | None:
            if not 0 <= checks.integer(root, "root") < job.size:
                raise ValueError(f"there is no rank {root}: the ranks are 0 to {job.size - 1}")
            return np.empty(shape, dtype) if root == job.rank else None

        whole = checks.checked(job, "gather", make_room)
        checks.agree(job, f"gather({name!r}, root={int(root)})")
        to = split.on_root(shape, job.size, root, job.rank)
        job.move_arrays([(dtype.itemsize, block.split.core, block.padded, to.core, whole)])
        return whole

    def whole(self, job: _core.Job, name: str) -> Any:
        return self.gather(job, name, 0)

    def foresee(self, size: int) -> dict[str, int]:
        needs = {}
        for name, block in self.items():
            array = block.spec
            is_large = math.prod(array.shape) * array.item_bytes >= _LARGE_BYTES * size
            if is_large and not array.has_boxes and size <= (array.most_members or size):
                boxes, halos = array.even(size, -1).boxes, [halo for _, halo, _ in array.axes]
                sides = boxes[..., 1] - boxes[..., 0] + 2 * np.array(halos)
                needs[name] = int(sides.prod(axis=1).max()) * array.item_bytes
        return needs

    def use_room(self, pieces: dict[str, Any]) -> None:
        self._room = pieces

    def _new_block(self, name: str, array: Spec, new: split.Split) -> Block:
        piece = self._room.pop(name, None)
        if piece is None or new.is_empty:
            return Block(array, new)
        if math.prod(new.padded_shape) * array.item_bytes > len(piece):  # it was declared anew
            return Block(array, new)
        return Block(array, new, np.ndarray(new.padded_shape, array.dtype, piece))

    def introduce(self, summary: None) -> _Introduction:
        runs = itertools.groupby(self, lambda name: _form_of(self[name]))
        return [(form, list(names)) for form, names in runs]

    def join(self, introduction: _Introduction) -> None:
        self._arriving = introduction

    def move(self, job: _core.Job, outbox: Outbox) -> None:
        runs, self._arriving = self._arriving or self.introduce(None), []
        moves: list[_core.Moved] = []
        blocks: dict[str, Block] = {}
        size, rank, has_leavers = job.size, job.rank, job.has_leavers
        for (pickled, boxes), names in runs:
            array = spec.unpickle(pickled)
            old = split.from_boxes(array.axes, boxes, -1) if boxes else array.even(job.old_size, -1)
            olds = {name: self[name].padded if self else None for name in names}
            if boxes and not has_leavers:
                # The members' own boxes stay put, to move once when they are declared again.
                empty = bytes((size - job.old_size) * old.boxes[0].nbytes)
                new = split.from_boxes(array.axes, boxes + empty, rank)
                blocks |= {name: Block(array, new, padded) for name, padded in olds.items()}
                continue
            new = array.even(size, rank)
            for name, padded in olds.items():
                room = None
                try:
                    if rank >= 0:
                        block = blocks[name] = self._new_block(name, array, new)
                        room = block.padded
                except MemoryError:
                    pass  # the core reports it, on every rank
                moves.append((array.item_bytes, old.core, padded, new.core, room))
        self._room.clear()
        if moves:
            job.move_arrays(moves)
        self.clear()
        self.update(blocks)

    def save(self, part: parts.Part, summary: None) -> dict[str, parts.Spans]:
        part.dtypes["arrays"] = {name: block.spec.dtype for name, block in self.items()}
        return {name: files.save(self[name], f"array{i}", part) for i, name in enumerate(self)}

    def describe(self, saved: list[dict[str, parts.Spans]]) -> dict[str, Any]:
        arrays = {
            name: files.describe(block.spec, [spans[name] for spans in saved])
            for name, block in self.items()
        }
        return {"arrays": arrays}

    @staticmethod
    def manifest_form(file_form: Any) -> dict[str, Any]:
        return {"arrays": {str: files.form(file_form)}}

    @staticmethod
    def find_files(manifest: dict[str, Any]) -> parts.Shapes:
        shapes: parts.Shapes = {}
        for name, saved in manifest["arrays"].items():
            shapes |= files.find_shapes(name, saved, manifest["size"])
        return shapes

    def load(self, source: parts.Source) -> None:
        for name, saved in source.manifest["arrays"].items():
            self[name] = files.load(name, saved, source, self._room.pop(name, None))
        self._room.clear()

    def outline(self) -> dict[str, bytes]:
        large = (item for item in self.items() if item[1].padded.nbytes >= _LARGE_BYTES)
        return {name: block.spec.pickled for name, block in large}

    def make_room(self, outline: dict[str, bytes], rank: int, size: int) -> None:
        """The kernel takes longer to find and clear new pages than the data takes to arrive."""
        for name, pickled in outline.items():
            array = spec.unpickle(pickled)
            room = self._room[name] = Block(array, array.even(size, rank)).padded
            room.reshape(-1).view(np.uint8)[:: mmap.PAGESIZE] = 0

    def finish_load(self, job: _core.Job) -> None:
        for key, block in enumerate(self.values()):
            if block.split.has_halo:
                job.update_halo(block.split.core, block.padded, block.spec.item_bytes, key)
