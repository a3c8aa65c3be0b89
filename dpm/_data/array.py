"""``world.array``: a NumPy array in even blocks along one axis."""

from __future__ import annotations

import functools
import math
import pickle
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from dpm import _core
from dpm._base import checks, payloads
from dpm._base.errors import refusal
from dpm._data import casts
from numpy.typing import NDArray

if TYPE_CHECKING:
    from dpm._world.entry import Entry


Fields = tuple[tuple[int, ...], np.dtype[Any], int, int, bool]


class Spec:
    """How an array was declared. What follows from that is worked out once, not at each resize."""

    def __init__(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], axis: int, halo: int, periodic: bool
    ) -> None:
        self.shape, self.dtype, self.axis = shape, dtype, axis
        self.halo, self.periodic = halo, periodic
        self.fields: Fields = shape, dtype, axis, halo, periodic
        self.pickled = payloads.dumps_by_value(self.fields)
        self.length = length = shape[axis]
        self._outer, self._inner = shape[:axis], shape[axis + 1 :]
        self._all_outer = (slice(None),) * axis
        row_bytes = math.prod(self._inner) * dtype.itemsize
        self.layout: _core.Layout = math.prod(self._outer), length, row_bytes, halo, periodic
        # Beyond this, a block that has rows is narrower than the halo.
        self.most_members = None if halo == 0 or (halo == 1 and length > 0) else length // halo

    def __reduce__(self) -> tuple[Callable[[bytes], Spec], tuple[bytes]]:
        return unpickle_spec, (self.pickled,)

    def __str__(self) -> str:
        options = [f"axis={self.axis}"] * bool(self.axis) + [f"halo={self.halo}"] * bool(self.halo)
        options += ["periodic=True"] * self.periodic
        return ", ".join([str(self.shape), str(self.dtype), *options])

    def with_rows(self, rows: int) -> tuple[int, ...]:
        return (*self._outer, rows, *self._inner)

    def rows(self, start: int, stop: int | None) -> tuple[slice, ...]:
        return (*self._all_outer, slice(start, stop))


@functools.lru_cache(maxsize=1024)
def unpickle_spec(pickled: bytes) -> Spec:
    return Spec(*pickle.loads(pickled))


def check_dtype(dtype: np.dtype[Any], what: str) -> None:
    if dtype.hasobject:
        kind, remedy = "object dtype", "keep Python objects in a list, with world.rows"
        if dtype.kind == "T":
            kind, remedy = "dtype", "use strings of a fixed width, such as 'U20', or rows in a list"
        problem = f"{what} has the {kind} {dtype}, whose items are pointers and cannot move"
        raise refusal(TypeError(f"{problem}; {remedy}"))
    if dtype.metadata or dtype.names:
        try:
            payloads.dumps_by_value(dtype)
        except Exception as error:
            raise refusal(TypeError(f"the dtype of {what} cannot be pickled: {error}")) from None


def parse_spec(name: str, shape: Any, dtype: Any, axis: Any, halo: Any, periodic: Any) -> Spec:
    what = f"array {name!r}"
    extents = shape if isinstance(shape, (tuple, list)) or np.ndim(shape) == 1 else [shape]
    shape = tuple(checks.integer(n, f"each extent of {what}", 0, 2**63 - 1) for n in extents)
    if not shape:
        raise ValueError(f"{what} needs an axis to be split along; use world.state for a scalar")
    axis = checks.integer(axis, f"the axis of {what}", -len(shape), len(shape) - 1) % len(shape)
    dtype = np.dtype(dtype)
    check_dtype(dtype, what)
    if dtype.itemsize == 0:
        raise ValueError(f"{what} needs a dtype with a size, such as 'U8', not {dtype}")
    halo = checks.integer(halo, f"the halo of {what}", 0)
    while dtype.subdtype:
        shape, dtype = shape + dtype.shape, dtype.base
    return Spec(shape, dtype, axis, halo, bool(periodic))


def check_halo(name: str, spec: Spec, size: int) -> None:
    if spec.most_members is not None and size > spec.most_members:
        raise ValueError(
            f"the halo of array {name!r} is wider than a block: {spec.length} rows among {size} "
            f"members leave a block with fewer than {spec.halo}"
        )


class Block:
    """One member's part of an array. It outlives the entry; its handles do not."""

    def __init__(
        self, spec: Spec, size: int, rank: int, padded: NDArray[Any] | None = None
    ) -> None:
        self.spec = spec
        self.start, self.stop = _core.block(spec.length, size, rank)
        end = self.stop - self.start + spec.halo
        if padded is None:
            # A block with rows gets its ghost rows as it is filled.
            make = np.empty if self.stop > self.start else np.zeros
            padded = make(spec.with_rows(end + spec.halo), spec.dtype)
        self.padded: NDArray[Any] = padded
        self.local = padded[spec.rows(spec.halo, end)]

    def clear_ghosts(self) -> None:
        spec, zero = self.spec, np.zeros((), self.spec.dtype)
        if spec.halo:
            self.padded[spec.rows(0, spec.halo)] = self.padded[spec.rows(-spec.halo, None)] = zero

    def rows(self, start: int, stop: int) -> NDArray[Any]:
        """Return a view of those global rows, which may be ghost rows."""
        first = self.start - self.spec.halo
        return self.padded[self.spec.rows(start - first, stop - first)]

    def fill(self, name: str, values: Any, rank: int) -> None:
        if np.shape(values) != self.local.shape:
            gave = "None" if values is None else f"shape {np.shape(values)}"
            raise ValueError(
                f"init({self.start}, {self.stop}) of array {name!r} returned {gave} on rank "
                f"{rank}, but the block has shape {self.local.shape}"
            )
        casts.copy_into(self.local, values, name)
        self.clear_ghosts()


class Array:
    """A handle to a distributed array, valid until the function is left."""

    __slots__ = ("_entry", "_key", "_layout", "_name")

    def __init__(self, entry: Entry, name: str) -> None:
        self._entry = entry
        self._name = name
        self._key = entry.halo_keys[name]
        self._layout = entry.store.blocks[name].spec.layout

    def __repr__(self) -> str:
        return f"<dpm array {self._name!r}>"

    def _block(self) -> Block:
        entry = self._entry
        if not entry.ok:
            entry.check(f"array {self._name!r}")
        return entry.store.blocks[self._name]

    @property
    def local(self) -> NDArray[Any]:
        """This member's block. Assigning to it copies in place."""
        return self._block().local

    @local.setter
    def local(self, values: Any) -> None:
        if values is not (local := self.local):
            casts.copy_into(local, values, self._name)

    @property
    def padded(self) -> NDArray[Any]:
        """The block with its ghost rows."""
        return self._block().padded

    @padded.setter
    def padded(self, values: Any) -> None:
        if values is not (padded := self.padded):
            casts.copy_into(padded, values, self._name)

    @property
    def start(self) -> int:
        """The global index of the block's first row."""
        return self._block().start

    @property
    def stop(self) -> int:
        """The global index after the block's last row."""
        return self._block().stop

    @property
    def counts(self) -> list[int]:
        """The number of rows on each member."""
        length, size = self._block().spec.length, self._entry.size
        return [stop - start for start, stop in (_core.block(length, size, r) for r in range(size))]

    def update_halo(self) -> None:
        """Fill the ghost rows from the neighbours. Collective."""
        self._entry.job.update_halo(self._layout, self._block().padded, self._key)

    def swap(self, other: Array) -> None:
        """Exchange contents with an array declared alike, without copying."""
        if not isinstance(other, Array):
            raise refusal(TypeError(f"swap needs another world.array, not {type(other).__name__}"))
        own, others = self._block(), other._block()
        if own.spec.fields != others.spec.fields:
            raise refusal(
                ValueError(
                    f"cannot swap array {self._name!r} ({own.spec}) with array {other._name!r} "
                    f"({others.spec}): they must be declared alike"
                )
            )
        blocks = self._entry.store.blocks
        blocks[self._name], blocks[other._name] = others, own

    def gather(self, root: int = 0) -> NDArray[Any] | None:
        """Return the whole array on ``root``, and None elsewhere. Collective."""
        block, job = self._block(), self._entry.job

        def make_room() -> NDArray[Any] | None:
            is_root = checks.integer(root, "root") == job.rank
            return np.empty(block.spec.shape, block.spec.dtype) if is_root else None

        whole = checks.checked(job, "gather", make_room)
        checks.agree(job, f"gather({self._name!r}, root={int(root)})")
        job.gather(self._layout, block.padded, whole, root)
        return whole


def _is_plainly(spec: Spec, layout: tuple[Any, ...]) -> bool:
    """A quick look, for the usual spellings."""
    shape = (layout[0],) if type(layout[0]) is int else layout[0]
    try:
        return (shape, np.dtype(layout[1]), *layout[2:]) == spec.fields
    except (TypeError, ValueError):
        return False


def _require_same(entry: Entry, name: str, known: Spec, layout: tuple[Any, ...]) -> None:
    try:
        spec = parse_spec(name, *layout)
        if spec.fields != known.fields:
            problem = f"array {name!r} was declared as ({known}), but now as ({spec})"
            raise (entry.explain_mismatch or ValueError)(problem)
    except (TypeError, ValueError) as error:
        raise refusal(error) from None


def declare_array(entry: Entry, name: Any, layout: tuple[Any, ...], init: Any) -> Array:
    """Create the array, or find the one that has moved here."""
    job, store = entry.job, entry.store
    if isinstance(name, str) and name in store.blocks:
        known = store.blocks[name].spec
        if not _is_plainly(known, layout):
            _require_same(entry, name, known, layout)
        return entry.handle(Array, name)

    def parse() -> Spec:
        spec = parse_spec(checks.text(name, "an array's name"), *layout)
        if init is not None:
            checks.function(init, f"init of array {name!r}")
        check_halo(name, spec, max([entry.size, *store.schedule.values()]))
        return spec

    spec = checks.checked(job, "array", parse)
    checks.agree(job, f"array({name!r}, {spec})")
    rows = _core.block(spec.length, entry.size, entry.rank)
    values = (
        init(*rows)
        if init
        else np.broadcast_to(np.zeros((), spec.dtype), spec.with_rows(rows[1] - rows[0]))
    )

    def make_block() -> Block:
        block = Block(spec, entry.size, entry.rank)
        block.fill(name, values, entry.rank)
        return block

    block = checks.checked(job, "init", make_block)
    checks.agree(job, f"init({name!r})")
    store.blocks[name] = block
    entry.note_array(name, spec)
    array = entry.handle(Array, name)
    array.update_halo()
    return array
