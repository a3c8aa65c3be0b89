"""Pickling pandas' frames and series, which may share memory until one of them is written."""

import functools
import importlib
import sys
from typing import Any

import numpy as np
from dpm import _core
from dpm._shipping.definitions import Reduced


def is_one(kind: type) -> bool:
    pandas = sys.modules.get("pandas")
    return kind in (getattr(pandas, "DataFrame", None), getattr(pandas, "Series", None))


@functools.lru_cache(maxsize=64)
def _make_labels(labels: tuple[str, ...], storage: str) -> Any:
    pandas = importlib.import_module("pandas")
    importlib.import_module("pandas.api.internals")
    return pandas.array(labels, pandas.StringDtype(storage, np.nan))


def _pack(values: Any) -> Any:
    """The pickle of a small array takes far longer than its bytes do."""
    is_small = type(values) is np.ndarray and 0 < values.nbytes < _core.LARGE_BYTES
    if is_small and values.dtype.isbuiltin == 1 and values.dtype.kind in "biufc":
        return values.shape, values.dtype.char, bytearray(values.tobytes())
    return values


def _unpack(values: Any) -> Any:
    return np.ndarray(*values) if type(values) is tuple else values


def _make(index: Any, labels: tuple[str, ...], storage: str, *blocks: Any) -> Any:
    names, pandas = _make_labels(labels, storage).copy(), sys.modules["pandas"]
    index = pandas.RangeIndex.from_range(range(*index)) if type(index) is tuple else index
    pairs = [(_unpack(values), np.array(places, np.intp)) for values, places in blocks]
    columns = pandas.Index._simple_new(names)
    return pandas.api.internals.create_dataframe_from_blocks(pairs, index, columns)


def _restore(kind: Any, state: dict[str, Any]) -> Any:
    (frame := kind.__new__(kind)).__setstate__(state)
    return frame


def _reduce_quickly(frame: Any) -> Any:
    """pandas' own pickle spends most of its time on the axes. Only pandas 3 has the dtype str."""
    pandas, columns, index = sys.modules["pandas"], frame._mgr.axes[0], frame.index
    is_plain = frame.ndim == 2 and not frame.attrs and frame.flags.allows_duplicate_labels
    if not (is_plain and columns.name is None and str(columns.dtype) == "str"):
        return _restore, (type(frame), frame.__getstate__())
    if type(index) is pandas.RangeIndex and index.name is None:
        index = index.start, index.stop, index.step
    blocks = [(_pack(it.values), it.mgr_locs.as_array.tolist()) for it in frame._mgr.blocks]
    return _make, (index, tuple(np.asarray(columns.array).tolist()), columns.dtype.storage, *blocks)


def reduce(frame: Any) -> Any:
    """A copy would go on sharing, but without the note that it must stop at a write."""
    pandas = sys.modules["pandas"]
    copies_on_write = (
        pandas.__version__ >= "3" or getattr(pandas.options.mode, "copy_on_write", 0) is True
    )
    if copies_on_write and any(it.refs.has_reference() for it in frame._mgr.blocks):
        return type(frame).copy, (Reduced(_reduce_quickly(frame)),)
    return NotImplemented if frame.attrs else _reduce_quickly(frame)  # those may refer to it
