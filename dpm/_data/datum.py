"""Declared data as the core's store takes and gives it. See csrc/core/store/store.h."""

import ast
import base64
import contextlib
import functools
import json
import pickle
from typing import Any

import numpy as np
from dpm._base import payloads

# A form, a spec, a name, an array or bytes, and a detail:
#
#   form    the detail that the core takes              and that it gives
#   ARRAY   the split                                   all ranks' boxes
#   ROWS    weights, None, or True for rows that stay
#   VALUE   a digest, or 0
#   SHARE   the number of objects in a list             the range of those that are this member's
Datum = tuple[int, bytes, str, Any, Any]

PICKLE, TEXT = "pickle", "text"  # in place of a dtype, for bytes


def to_json(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(
        errors="surrogatepass"
    )


def _without_metadata(descr: Any) -> Any:
    if isinstance(descr, list):
        return [(name, _without_metadata(kind), *shape) for name, kind, *shape in descr]
    if isinstance(descr, tuple):  # a type, and either its metadata or its shape
        kind = _without_metadata(descr[0])
        return kind if isinstance(descr[1], dict) else (kind, descr[1])
    return descr


def _spell_for_npy(dtype: np.dtype[Any]) -> str:
    """Give raw bytes if a .npy header cannot give the dtype, as with fields out of order."""
    npy: Any = np.lib.format
    with contextlib.suppress(ValueError, TypeError, SyntaxError):
        descr = dtype.str if dtype.names is None else _without_metadata(dtype.descr)
        read = npy.descr_to_dtype(ast.literal_eval(repr(descr)))
        if read.itemsize == dtype.itemsize and not read.hasobject:
            return str(descr)
    return f"|V{dtype.itemsize}"


def is_plain(dtype: np.dtype[Any]) -> bool:
    """Whether ``dtype.str`` says all of it."""
    is_numpys = dtype.kind in "biufcmMSU" and dtype.isbuiltin != 2
    return is_numpys and dtype.names is None and not dtype.metadata


def describe_items(dtype: np.dtype[Any] | str) -> dict[str, Any]:
    if isinstance(dtype, str):
        return {"dtype": dtype, "item_bytes": 1}
    if is_plain(dtype):
        return {"dtype": dtype.str, "item_bytes": dtype.itemsize}
    exact = base64.b64encode(payloads.dumps_by_value(dtype)).decode()
    return {"dtype": _spell_for_npy(dtype), "item_bytes": dtype.itemsize, "exact_dtype": exact}


def make_spec(kind: str, dtype: np.dtype[Any] | str, shape: Any, **more: Any) -> bytes:
    return to_json({"kind": kind, **describe_items(dtype), "shape": shape, **more})


@functools.lru_cache(maxsize=1024)
def read_spec(spec: bytes) -> dict[str, Any]:
    return json.loads(spec)  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=1024)
def dtype_of(spec: bytes) -> np.dtype[Any] | None:
    """Return None for bytes. The extension calls this before it makes room for a datum."""
    fields = read_spec(spec)
    if fields["dtype"] in (PICKLE, TEXT):
        return None
    exact = fields.get("exact_dtype")
    dtype: np.dtype[Any] = np.dtype(
        pickle.loads(base64.b64decode(exact)) if exact else fields["dtype"]
    )
    if dtype.itemsize != fields["item_bytes"] or dtype.hasobject or dtype.subdtype:
        raise ValueError(f"items of {fields['item_bytes']} bytes cannot have the dtype {dtype}")
    return dtype


def by_kind(data: list[Datum]) -> dict[str, list[Datum]]:
    groups: dict[str, list[Datum]] = {}
    last_spec, group = b"", []
    for datum in data:
        if datum[1] is not last_spec:
            group = groups.setdefault(read_spec(last_spec := datum[1])["kind"], [])
        group.append(datum)
    return groups
