"""All of one member's arrays, as a kind of declared data."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
from dpm import _core
from dpm._base import checks, tensors
from dpm._data.datum import Datum
from dpm._data.kind import Kind
from dpm._data.kinds.array import spec, split
from dpm._data.kinds.array.block import Block
from dpm._data.kinds.array.buffers import in_buffer
from dpm._data.kinds.array.spec import Spec
from dpm._fingerprint import digests
from numpy.typing import NDArray


class Blocks(Kind[Block]):
    """This member's block of each array. ``bound`` has the ``buffer=`` of those that have one."""

    noun, is_split, is_lent = "array", True, True

    def __init__(self) -> None:
        super().__init__()
        self.halo_keys: dict[str, int] = {}  # tell the arrays' halo messages apart
        self.on_devices: set[str] = set()  # the arrays of which some member has its block there
        self.set_aside: dict[str, tuple[Block, Exception]] = {}  # see declaration.py
        self._buffers: dict[str, Any] = {}  # the caller's arrays in which blocks now live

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
        self.on_devices.clear()

    def rebind(self, earlier: dict[str, Any]) -> None:
        """A job cannot bind a buffer to such an array."""

    def lent(self) -> Iterator[tuple[str, Any]]:
        """A buffer goes by its address if it tells that, since PyTorch can give it another."""
        for name, buffer in self._buffers.items():
            if (block := self[name]).is_on_device:
                yield from ((name, it) for it in (block.with_ghosts, block.local))
                is_located = tensors.Extent.of(buffer) is not None
            else:
                is_located = isinstance(buffer, np.ndarray) or tensors.view_of(buffer) is not None
            if not is_located:
                yield name, buffer

    def checksum(self, name: str) -> int:
        block = self.present(name).on_host()
        return digests.of_array(block.padded[block.split.inner])

    def gather(self, job: _core.Job, name: str, root: Any) -> Any:
        block = self.present(name)
        shape, dtype = block.spec.shape, block.spec.dtype

        def make_room() -> tuple[NDArray[Any], NDArray[Any] | None]:
            if not 0 <= checks.integer(root, "root") < job.size:
                raise ValueError(f"there is no rank {root}: the ranks are 0 to {job.size - 1}")
            return block.on_host().padded, np.empty(shape, dtype) if root == job.rank else None

        own, whole = checks.checked(job, "gather", make_room)
        checks.agree(job, f"gather({name!r}, root={int(root)})")
        to = split.on_root(shape, job.size, root, job.rank)
        job.move_arrays([(dtype.itemsize, block.split.core, own, to.core, whole)])
        return None if whole is None else block.show(whole)

    def whole(self, job: _core.Job, name: str) -> Any:
        return self.gather(job, name, 0)

    def pack(self, is_for_move: bool) -> list[Datum]:
        return [
            (_core.ARRAY, it.spec.text, name, it.on_host().padded, it.split.core)
            for name, it in self.items()
        ]

    def unpack(self, job: _core.Job, data: list[Datum]) -> None:
        size, rank = job.size, job.rank
        for (text, boxes), alike in itertools.groupby(data, operator.itemgetter(1, 4)):
            array, arrays = spec.read(text), list(alike)
            array.check_halo(arrays[0][2], size)
            if (held := array.even(size, rank)).fields[1] != boxes:
                held = split.from_boxes(array.axes, boxes, rank)
            self.update({name: Block(array, held, padded) for _, _, name, padded, _ in arrays})
