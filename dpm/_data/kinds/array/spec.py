"""How an array was declared, and checking the arguments that say so."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from dpm import _core
from dpm._base import checks
from dpm._data import casts, datum
from dpm._data.kinds.array import split


class Layout(NamedTuple):
    """The arguments of ``world.array`` that all members give alike, unchecked."""

    shape: Any
    dtype: Any
    axis: Any
    halo: Any
    periodic: Any
    has_boxes: bool


class Spec:
    """A checked layout. What follows from it is worked out once, not at each resize.

    If ``axis`` is a tuple, ``halo`` and ``periodic`` are tuples of its length.
    """

    def __init__(self, layout: Layout, text: bytes) -> None:
        self.fields, self.text = layout, text
        self.shape: tuple[int, ...] = layout.shape
        self.dtype: np.dtype[Any] = layout.dtype
        self.item_bytes, self.has_boxes = self.dtype.itemsize, layout.has_boxes
        self.nbytes = math.prod(self.shape) * self.item_bytes
        self.is_slabs = not isinstance(layout.axis, tuple)
        given = [(value,) if self.is_slabs else value for value in layout[2:5]]
        self.split_axes: tuple[int, ...] = given[0]
        ghosts = {axis: rest for axis, *rest in zip(*given, strict=True)}
        self.axes: _core.Axes = tuple(
            (length, *ghosts.get(axis, (0, False))) for axis, length in enumerate(self.shape)
        )
        # Beyond this, a slab that has rows is narrower than the halo.
        self.most_members: int | None = None
        if self.is_slabs and (halo := layout.halo):
            length = self.shape[layout.axis]
            self.most_members = None if halo == 1 and length > 0 else length // halo

    def __str__(self) -> str:
        _, _, axis, halo, periodic, has_boxes = self.fields
        options = ["box=..."] if has_boxes else [f"axis={axis}"] * (axis != 0)
        options += [f"halo={halo}"] * bool(np.any(halo))
        options += [f"periodic={periodic}"] * bool(np.any(periodic))
        return ", ".join([str(self.shape), str(self.dtype), *options])

    def even(self, size: int, rank: int) -> split.Split:
        return split.even(self.axes, self.split_axes, size, rank)

    def over_split_axes(self, values: Any) -> Any:
        """Of one value for each axis, return that of the split axis, or a tuple of those."""
        chosen = tuple(values[axis] for axis in self.split_axes)
        return chosen[0] if self.is_slabs else chosen

    def is_spelled_by(self, shape: Any, dtype: Any, axis: Any, halo: Any, periodic: Any) -> bool:
        """Whether the arguments give this spec in a usual way, which is quicker than parsing."""
        shape = (shape,) if type(shape) is int else shape
        try:
            return (shape, np.dtype(dtype), axis, halo, periodic, False) == self.fields
        except (TypeError, ValueError):
            return False

    def check_halo(self, name: str, size: int) -> None:
        if self.most_members is not None and size > self.most_members:
            length, halo, _ = self.axes[self.split_axes[0]]
            raise ValueError(
                f"the halo of array {name!r} is wider than a block: {length} rows among {size} "
                f"members leave a block with fewer than {halo}"
            )
        for axis, (length, halo, _) in enumerate(self.axes):
            if halo > length:
                raise ValueError(
                    f"the halo of array {name!r} is {halo}, but axis {axis} has length {length}"
                )


@functools.lru_cache(maxsize=1024)
def read(text: bytes) -> Spec:
    fields = datum.read_spec(text)
    values = (fields[key] for key in ("shape", "axis", "halo", "periodic"))
    shape, *by_axis = (tuple(it) if isinstance(it, list) else it for it in values)
    axis, halo, periodic = by_axis
    return Spec(
        Layout(shape, datum.dtype_of(text), axis, halo, periodic, "has_boxes" in fields), text
    )


def _is_sequence(value: Any) -> bool:
    return isinstance(value, (tuple, list)) or np.ndim(value) == 1


def _for_each_axis(value: Any, count: int, what: str) -> list[Any]:
    if not _is_sequence(value):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"{what} needs one value, or one for each of {count} split axes: {value}")
    return list(value)


def _parse_axes(layout: Layout, count: int, what: str) -> tuple[int, ...]:
    if layout.has_boxes:
        if _is_sequence(layout.axis) or layout.axis != 0:
            raise ValueError(f"{what} has box=, which splits every axis, so it takes no axis=")
        return tuple(range(count))
    given = layout.axis if _is_sequence(layout.axis) else [layout.axis]
    axes = tuple(checks.integer(a, f"the axis of {what}", -count, count - 1) % count for a in given)
    if not axes or len(set(axes)) < len(axes):
        raise ValueError(f"the axis of {what} must list each split axis once, not {layout.axis}")
    return axes


def parse(name: str, layout: Layout) -> Spec:
    what = f"array {name!r}"
    extents = layout.shape if _is_sequence(layout.shape) else [layout.shape]
    shape = tuple(checks.integer(n, f"each extent of {what}", 0, 2**63 - 1) for n in extents)
    if not shape:
        raise ValueError(f"{what} needs an axis to be split along; use world.state for a scalar")
    axes = _parse_axes(layout, len(shape), what)
    dtype = np.dtype(layout.dtype)
    casts.check_dtype(dtype, what)
    if dtype.itemsize == 0:
        raise ValueError(f"{what} needs a dtype with a size, such as 'U8', not {dtype}")
    halos = _for_each_axis(layout.halo, len(axes), f"the halo of {what}")
    halo = tuple(checks.integer(width, f"the halo of {what}", 0) for width in halos)
    periodic = tuple(map(bool, _for_each_axis(layout.periodic, len(axes), f"periodic of {what}")))
    while dtype.subdtype:
        shape, dtype = shape + dtype.shape, dtype.base
    has_several = layout.has_boxes or _is_sequence(layout.axis)
    by_axis = (axes, halo, periodic) if has_several else (axes[0], halo[0], periodic[0])
    options: dict[str, Any] = dict(zip(("axis", "halo", "periodic"), by_axis, strict=True))
    if layout.has_boxes:
        options["has_boxes"] = True
    return read(datum.make_spec("array", dtype, shape, **options))  # equal arrays share one


def parse_box(name: str, spec: Spec, box: Any, rank: int) -> split.Boxes:
    """Return the start and the stop on each axis. The core checks that they are in order."""
    what, count = f"the box of array {name!r} on rank {rank}", len(spec.split_axes)
    slices = [box] if isinstance(box, slice) else box
    if not isinstance(slices, (tuple, list)) or not all(isinstance(s, slice) for s in slices):
        raise TypeError(f"{what} must be a tuple of slices, not {box!r}")
    if len(slices) != count:
        raise ValueError(f"{what} needs a slice for each of its {count} axes, not {len(slices)}")
    ranges = np.array([(0, length) for length in spec.shape], np.int64)
    for axis, given in enumerate(slices):
        if given.step not in (None, 1):
            raise ValueError(f"{what} must have slices without a step, not {given}")
        for side, end in enumerate((given.start, given.stop)):
            if end is not None:
                ranges[axis, side] = checks.integer(end, f"each end of {what}", 0, 2**63 - 1)
    return ranges
