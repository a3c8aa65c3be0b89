"""An array in a checkpoint: a file for each member's box, and for the ghosts beyond its ends."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from dpm import _core
from dpm._data import parts
from dpm._data.kinds.array import spec as specs
from dpm._data.kinds.array import split
from dpm._data.kinds.array.block import Block
from dpm._data.kinds.array.spec import Layout, Spec
from numpy.typing import NDArray

Ranges = list[list[int]]  # a start and a stop for each axis

_COUNT, _HALO, _INDEX = range(2**63), range(2**31), range(-(2**31), 2**63)


def form(file_form: Any) -> dict[str, Any]:
    """An array with one split axis has single values where one with several has lists."""
    spans = [{"file": file_form, "start": (_INDEX, [_INDEX]), "stop": (_INDEX, [_INDEX])}]
    ghosts = {"halo": (_HALO, [_HALO]), "periodic": (bool, [bool]), "ghosts": spans}
    return {"shape": [_COUNT], "axis": (_COUNT, [_COUNT]), "parts": spans} | ghosts


def _outer_ghosts(spec: Spec, box: Ranges) -> Iterator[Ranges]:
    """Give the ghosts of that box which no neighbour can refill, in boxes that do not overlap."""
    if any(halo and a == b for (_, halo, _), (a, b) in zip(spec.axes, box, strict=True)):
        return
    box = [list(ends) for ends in box]
    for axis, (length, halo, periodic) in enumerate(spec.axes):
        for side, ghosts in enumerate(([-halo, 0], [length, length + halo])):
            if halo and not periodic and box[axis][side] == ghosts[1 - side]:
                yield [list(ghosts if other == axis else ends) for other, ends in enumerate(box)]
                box[axis][side] = ghosts[side]


def save(block: Block, stem: str, part: parts.Part) -> parts.Spans:
    """Add the block's files to the part. Returns the span of its box, and then its ghosts'."""
    box, spans = block.split.boxes[part.rank].tolist(), []
    for number, ranges in enumerate([box, *_outer_ghosts(block.spec, box)]):
        file = f"{stem}-{part.rank}{f'-{number}' if number else ''}.npy"
        part.arrays[file] = block.view(ranges)
        start, stop = map(block.spec.over_split_axes, zip(*ranges, strict=True))
        spans.append({"file": file, "start": start, "stop": stop})
    return spans


def describe(spec: Spec, saved: list[parts.Spans]) -> dict[str, Any]:
    return {
        "shape": spec.shape,
        "dtype": str(spec.dtype),
        "axis": spec.fields.axis,
        "halo": spec.fields.halo,
        "periodic": spec.fields.periodic,
        "parts": [spans[0] for spans in saved],
        "ghosts": [ghost for spans in saved for ghost in spans[1:]],
    }


def _spec_of(name: str, saved: dict[str, Any], dtype: Any) -> Spec:
    layout = Layout(saved["shape"], dtype, saved["axis"], saved["halo"], saved["periodic"], False)
    return specs.parse(name, layout)


def _ranges_of(spec: Spec, span: dict[str, Any]) -> Ranges:
    ranges = [[0, length] for length in spec.shape]
    starts, stops = ([span[key]] if spec.is_slabs else span[key] for key in ("start", "stop"))
    for axis, start, stop in zip(spec.split_axes, starts, stops, strict=True):
        ranges[axis] = [start, stop]
    return ranges


def find_shapes(name: str, saved: dict[str, Any], size: int) -> parts.Shapes:
    """Return the shape of each file. Raises ValueError if the description is at odds."""
    try:
        spec = _spec_of(name, saved, np.uint8)
        spec.check_halo(name, size)
        boxes, ghosts = ([_ranges_of(spec, s) for s in saved[key]] for key in ("parts", "ghosts"))
        split.Split(spec.axes, np.array(boxes, np.int64).tobytes(), -1)
        if len(boxes) != size or ghosts != [g for box in boxes for g in _outer_ghosts(spec, box)]:
            raise ValueError("it has not one for each member, and the ghosts of each")
        files = zip(saved["parts"] + saved["ghosts"], boxes + ghosts, strict=True)
        return {span["file"]: tuple(b - a for a, b in ranges) for span, ranges in files}
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"the layout of array {name!r} does not match its parts: {error}"
        ) from None


def load(
    name: str, saved: dict[str, Any], source: parts.Source, room: NDArray[Any] | None
) -> Block:
    """Read this member's even block, into ``room`` if that fits.

    Ghosts across a periodic end are left at zero.
    """
    if (dtype := source.dtypes.get("arrays", {}).get(name)) is None:
        dtype = source.files.dtype(saved["parts"][0]["file"])
    spec = _spec_of(name, saved, dtype)
    spec.check_halo(name, source.size)
    even = spec.even(source.size, source.rank)
    fits = room is not None and (room.shape, room.dtype) == (even.padded_shape, spec.dtype)
    block = Block(spec, even, room.view(spec.dtype) if room is not None and fits else None)
    if block.split.is_empty:
        return block
    block.clear_ghosts()
    spans = saved["parts"] + saved["ghosts"]
    boxes = np.array([_ranges_of(spec, span) for span in spans], np.int64)
    wanted = block.split.boxes[source.rank] + [(-halo, halo) for _, halo, _ in spec.axes]
    found = np.empty((len(spans), 1 + wanted.size), np.int64)
    count = _core.find_overlaps(boxes, len(spans), wanted, len(wanted), found)
    for row in found[:count]:
        ranges = row[1:].reshape(-1, 2)
        in_file = tuple(slice(*ends) for ends in ranges - boxes[row[0], :, :1])
        source.files.copy(block.view(ranges), spans[row[0]]["file"], in_file)
    return block
