"""``world.array``: a NumPy array in even blocks along one axis."""

from __future__ import annotations

import functools
import math
import pickle
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from dpm import _core
from dpm._base import checks, payloads
from dpm._base.errors import refusal
from dpm._data import casts, parts
from dpm._data.kind import Kind, Outbox, Scope
from numpy.typing import NDArray


class Spec:
    """How an array was declared. What follows from that is worked out once, not at each resize."""

    def __init__(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], axis: int, halo: int, periodic: bool
    ) -> None:
        self.shape, self.dtype, self.axis = shape, dtype, axis
        self.halo, self.periodic = halo, periodic
        self.fields = shape, dtype, axis, halo, periodic
        self.pickled = payloads.dumps_by_value(self.fields)
        self.length = length = shape[axis]
        self._outer, self._inner = shape[:axis], shape[axis + 1 :]
        self._all_outer = (slice(None),) * axis
        row_bytes = math.prod(self._inner) * dtype.itemsize
        self.layout: _core.Layout = math.prod(self._outer), length, row_bytes, halo, periodic
        # Beyond this, a block that has rows is narrower than the halo.
        self.most_members = None if halo == 0 or (halo == 1 and length > 0) else length // halo

    def __reduce__(self) -> tuple[Callable[[bytes], Spec], tuple[bytes]]:
        return _unpickle_spec, (self.pickled,)

    def __str__(self) -> str:
        options = [f"axis={self.axis}"] * bool(self.axis) + [f"halo={self.halo}"] * bool(self.halo)
        options += ["periodic=True"] * self.periodic
        return ", ".join([str(self.shape), str(self.dtype), *options])

    def with_rows(self, rows: int) -> tuple[int, ...]:
        return (*self._outer, rows, *self._inner)

    def rows(self, start: int, stop: int | None) -> tuple[slice, ...]:
        return (*self._all_outer, slice(start, stop))


@functools.lru_cache(maxsize=1024)
def _unpickle_spec(pickled: bytes) -> Spec:
    return Spec(*pickle.loads(pickled))


def _parse_spec(name: str, shape: Any, dtype: Any, axis: Any, halo: Any, periodic: Any) -> Spec:
    what = f"array {name!r}"
    extents = shape if isinstance(shape, (tuple, list)) or np.ndim(shape) == 1 else [shape]
    shape = tuple(checks.integer(n, f"each extent of {what}", 0, 2**63 - 1) for n in extents)
    if not shape:
        raise ValueError(f"{what} needs an axis to be split along; use world.state for a scalar")
    axis = checks.integer(axis, f"the axis of {what}", -len(shape), len(shape) - 1) % len(shape)
    dtype = np.dtype(dtype)
    casts.check_dtype(dtype, what)
    if dtype.itemsize == 0:
        raise ValueError(f"{what} needs a dtype with a size, such as 'U8', not {dtype}")
    halo = checks.integer(halo, f"the halo of {what}", 0)
    while dtype.subdtype:
        shape, dtype = shape + dtype.shape, dtype.base
    return Spec(shape, dtype, axis, halo, bool(periodic))


def _check_halo(name: str, spec: Spec, size: int) -> None:
    if spec.most_members is not None and size > spec.most_members:
        raise ValueError(
            f"the halo of array {name!r} is wider than a block: {spec.length} rows among {size} "
            f"members leave a block with fewer than {spec.halo}"
        )


class Block:
    """One member's part of an array. It outlives the entry; its handles do not."""

    def __init__(self, spec: Spec, span: tuple[int, int], padded: Any = None) -> None:
        self.spec = spec
        self.start, self.stop = span
        end = self.stop - self.start + spec.halo
        if padded is None:
            # A block with rows gets its ghost rows as it is filled.
            make = np.empty if self.stop > self.start else np.zeros
            padded = make(spec.with_rows(end + spec.halo), spec.dtype)
        self.padded: NDArray[Any] = padded
        self.local: NDArray[Any] = padded[spec.rows(spec.halo, end)]

    def __reduce__(self) -> Any:
        return Block, (self.spec, (self.start, self.stop), self.padded)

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


class Blocks(Kind[Block]):
    """This member's block of each array."""

    noun, has_npy_files, must_be_saved = "array", True, True

    def __init__(self) -> None:
        self.halo_keys: dict[str, int] = {}  # tell the arrays' halo messages apart
        self._arriving: dict[str, Spec] = {}  # on a joiner, until the move

    def enter(self, job: _core.Job) -> None:
        self.halo_keys.clear()
        for name, block in self.items():
            self.register(job, name, block.spec)

    def register(self, job: _core.Job, name: str, spec: Spec) -> None:
        self.halo_keys[name] = len(self.halo_keys)
        if spec.most_members is not None and spec.most_members < 2**31:
            reason = f"the halo of array {name!r:.100} would be wider than a block"
            job.limit_size(spec.most_members, reason)

    def introduce(self, summary: None) -> dict[str, bytes]:
        return {name: block.spec.pickled for name, block in self.items()}

    def join(self, introduction: dict[str, bytes]) -> None:
        self._arriving = {name: _unpickle_spec(spec) for name, spec in introduction.items()}

    def move(self, job: _core.Job, outbox: Outbox) -> None:
        specs, self._arriving = self._arriving or {n: b.spec for n, b in self.items()}, {}
        size, rank = job.size, job.rank
        for name, spec in specs.items():
            try:
                new = Block(spec, _core.block(spec.length, size, rank)) if rank >= 0 else None
            except MemoryError:
                new = None  # the core reports it, on every rank
            old = self.get(name)
            job.move(spec.layout, old.padded if old else None, new.padded if new else None)
            del old  # so that it is freed before the next array's new block is made
            if new:
                self[name] = new
            else:
                del self[name]

    def save(self, part: parts.Part, summary: None) -> dict[str, parts.Spans]:
        """Return each block's span, followed by those of the array's outer ghost rows."""
        spans: dict[str, parts.Spans] = {name: [] for name in self}
        for number, (name, block) in enumerate(self.items()):
            spec, sides = block.spec, {str(part.rank): (block.start, block.stop)}
            if spec.halo and not spec.periodic and block.stop > block.start:
                if block.start == 0:
                    sides["low"] = -spec.halo, 0
                if block.stop == spec.length:
                    sides["high"] = spec.length, spec.length + spec.halo
            for side, (start, stop) in sides.items():
                part.arrays[file := f"array{number}-{side}.npy"] = block.rows(start, stop)
                spans[name].append({"file": file, "start": start, "stop": stop})
        part.dtypes["arrays"] = {name: block.spec.dtype for name, block in self.items()}
        return spans

    def describe(self, saved: list[dict[str, parts.Spans]]) -> dict[str, Any]:
        arrays = {
            name: {
                "shape": block.spec.shape,
                "dtype": str(block.spec.dtype),
                "axis": block.spec.axis,
                "halo": block.spec.halo,
                "periodic": block.spec.periodic,
                "parts": [spans[name][0] for spans in saved],
                "ghosts": [ghost for spans in saved for ghost in spans[name][1:]],
            }
            for name, block in self.items()
        }
        return {"arrays": arrays}

    @staticmethod
    def manifest_form(parts_form: Any) -> dict[str, Any]:
        count = range(2**63)
        spec = {"shape": [count], "axis": count, "halo": range(2**31), "periodic": bool}
        return {"arrays": {str: spec | {"parts": parts_form, "ghosts": parts_form}}}

    @staticmethod
    def find_files(manifest: dict[str, Any]) -> parts.Shapes:
        shapes: parts.Shapes = {}
        for name, array in manifest["arrays"].items():
            size, shape, axis, halo = manifest["size"], array["shape"], array["axis"], array["halo"]
            length = parts.count_rows(name, array["parts"], size)
            sides = [(-halo, 0), (length, length + halo)] if halo and not array["periodic"] else []
            if (
                shape[axis : axis + 1] != [length]
                or halo * (size if halo > 1 else 1) > length
                or [(ghost["start"], ghost["stop"]) for ghost in array["ghosts"]] != sides
            ):
                raise ValueError(f"the layout of array {name!r} does not match its parts")
            for span in array["parts"] + array["ghosts"]:
                rows = span["stop"] - span["start"]
                shapes[span["file"]] = *shape[:axis], rows, *shape[axis + 1 :]
        return shapes

    def load(self, source: parts.Source) -> None:
        for name, it in source.manifest["arrays"].items():
            if (dtype := source.dtypes.get("arrays", {}).get(name)) is None:
                dtype = source.map_array(it["parts"][0]["file"]).dtype
            spec = Spec(tuple(it["shape"]), dtype, it["axis"], it["halo"], it["periodic"])
            _check_halo(name, spec, source.size)
            block = self[name] = Block(spec, _core.block(spec.length, source.size, source.rank))
            block.clear_ghosts()
            wanted = parts.overlaps(it["parts"], block.start, block.stop)
            ghosts = parts.overlaps(it["ghosts"], block.start - spec.halo, block.stop + spec.halo)
            for file, first, low, high in (*wanted, *(ghosts if block.stop > block.start else ())):
                source.copy(block.rows(low, high), file, spec.rows(low - first, high - first))

    def finish_load(self, job: _core.Job) -> None:
        for key, block in enumerate(self.values()):
            job.update_halo(block.spec.layout, block.padded, key)


KIND = Blocks


class Array:
    """A handle to a distributed array, valid until the function is left."""

    __module__ = "dpm._array"  # see _pickled_names.py
    __slots__ = ("_key", "_layout", "_name", "_scope")

    def __init__(self, scope: Scope, name: str) -> None:
        self._scope = scope
        self._name = name
        self._key = scope.data[Blocks].halo_keys[name]
        self._layout = scope.data[Blocks][name].spec.layout

    def __repr__(self) -> str:
        return f"<dpm array {self._name!r}>"

    def _block(self) -> Block:
        scope = self._scope
        if not scope.ok:
            scope.check(f"array {self._name!r}")
        return scope.data[Blocks][self._name]  # type: ignore[no-any-return]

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
        length, size = self._block().spec.length, self._scope.size
        return [stop - start for start, stop in (_core.block(length, size, r) for r in range(size))]

    def update_halo(self) -> None:
        """Fill the ghost rows from the neighbours. Collective."""
        self._scope.job.update_halo(self._layout, self._block().padded, self._key)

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
        blocks = self._scope.data[Blocks]
        blocks[self._name], blocks[other._name] = others, own

    def gather(self, root: int = 0) -> NDArray[Any] | None:
        """Return the whole array on ``root``, and None elsewhere. Collective."""
        block, job = self._block(), self._scope.job

        def make_room() -> NDArray[Any] | None:
            is_root = checks.integer(root, "root") == job.rank
            return np.empty(block.spec.shape, block.spec.dtype) if is_root else None

        whole = checks.checked(job, "gather", make_room)
        checks.agree(job, f"gather({self._name!r}, root={int(root)})")
        job.gather(self._layout, block.padded, whole, root)
        return whole


def _is_plainly(spec: Spec, layout: tuple[Any, ...]) -> bool:
    """Whether the arguments spell that spec in a usual way, which is quicker than parsing them."""
    shape = (layout[0],) if type(layout[0]) is int else layout[0]
    try:
        return (shape, np.dtype(layout[1]), *layout[2:]) == spec.fields
    except (TypeError, ValueError):
        return False


def _require_same(scope: Scope, name: str, known: Spec, layout: tuple[Any, ...]) -> None:
    try:
        spec = _parse_spec(name, *layout)
        if spec.fields != known.fields:
            problem = f"array {name!r} was declared as ({known}), but now as ({spec})"
            raise (scope.explain_mismatch or ValueError)(problem)
    except (TypeError, ValueError) as error:
        raise refusal(error) from None


def declare(scope: Scope, name: Any, layout: Any, init: Any, sizes: Iterable[int]) -> Array:
    """Create the array, or find the one that has moved here. ``sizes`` are those scheduled."""
    job, blocks = scope.job, scope.data[Blocks]
    if isinstance(name, str) and name in blocks:
        known = blocks[name].spec
        if not _is_plainly(known, layout):
            _require_same(scope, name, known, layout)
        return scope.handle(Array, name)

    def parse() -> Spec:
        spec = _parse_spec(checks.text(name, "an array's name"), *layout)
        if init is not None:
            checks.function(init, f"init of array {name!r}")
        _check_halo(name, spec, max([scope.size, *sizes]))
        return spec

    spec = checks.checked(job, "array", parse)
    checks.agree(job, f"array({name!r}, {spec})")
    start, stop = _core.block(spec.length, scope.size, scope.rank)
    zero = np.zeros((), spec.dtype)
    values = init(start, stop) if init else np.broadcast_to(zero, spec.with_rows(stop - start))

    def make_block() -> Block:
        block = Block(spec, (start, stop))
        block.fill(name, values, scope.rank)
        return block

    block = checks.checked(job, "init", make_block)
    checks.agree(job, f"init({name!r})")
    blocks[name] = block
    blocks.register(job, name, spec)
    array = scope.handle(Array, name)
    array.update_halo()
    return array
