"""Pickling declared data so that it comes back as it was."""

import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any

from dpm._base import array_pickles, footprints, payloads
from dpm._base.array_pickles import Placement
from dpm._base.footprints import Span

Buffers = list[pickle.PickleBuffer]
_LARGE_BYTES = 1 << 16


class _ByName(pickle.Pickler):
    placements: dict[int, Placement]
    waits: bool

    def reducer_override(self, obj: Any) -> Any:
        return array_pickles.reduce(obj, self.placements.get(id(obj)), self.waits)


class _WithCode(payloads.ByNameIfPossible):
    placements: dict[int, Placement]
    waits: bool

    def reducer_override(self, obj: Any) -> Any:
        reduced = array_pickles.reduce(obj, self.placements.get(id(obj)), self.waits)
        return super().reducer_override(obj) if reduced is NotImplemented else reduced


def _dumps(value: Any, placements: dict[int, Placement], large: Buffers | None) -> bytes:
    buffers = [] if large is None else large

    def is_kept_within(buffer: pickle.PickleBuffer) -> bool:
        if not (is_small := large is None or buffer.raw().nbytes < _LARGE_BYTES):
            buffers.append(buffer)
        return is_small

    def dump(kind: type[_ByName | _WithCode]) -> bytes:
        buffers.clear()
        pickler = kind(file := io.BytesIO(), 5, buffer_callback=is_kept_within)
        pickler.placements, pickler.waits = placements, large is not None
        pickler.dump(value)
        return file.getvalue()

    try:
        return dump(_ByName)
    except (pickle.PicklingError, AttributeError):
        return dump(_WithCode)


def dumps(value: Any, what: str, spans: Sequence[Span] = (), large: Buffers | None = None) -> bytes:
    """Raises TypeError, which names ``what``, if the value cannot be pickled.

    The arrays and tensors of those ``spans`` will share memory as they do now. ``large`` is for
    replicated values: it lists the memory of large arrays, which is left out of the pickle, and
    what was on a device will wait for its declaration.
    """
    placements = footprints.place_in_regions(spans) if len(spans) > 1 else {}
    return payloads.dumps_or_refuse(value, what, lambda it: _dumps(it, placements, large))


class Payload:
    """A payload of an exchange, which arrives as ``unpack`` makes it from its pickle."""

    def __init__(self, value: Any, unpack: Callable[[bytes], Any]) -> None:
        self._value, self._unpack = value, unpack

    def __reduce__(self) -> tuple[Callable[[bytes], Any], tuple[bytes]]:
        return self._unpack, (dumps(self._value, "an item of rows, or a tally,"),)
