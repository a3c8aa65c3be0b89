"""Deep copies that share among themselves the objects and the memory that their originals share."""

import copy
import io
import pickle
from typing import Any, TypeVar

import numpy as np
from dpm import _core
from dpm._base import array_pickles, devices, footprints
from dpm._base.array_pickles import Placement
from dpm._base.footprints import Footprint, Span

_T = TypeVar("_T")


class _Pickler(pickle.Pickler):
    """Its pickle refers by id to what is ``ready``: copies, and what is not to be copied."""

    def __init__(
        self, file: io.BytesIO, ready: dict[int, Any], placed: dict[int, Placement]
    ) -> None:
        super().__init__(file, 5)
        self._ready, self._placed = ready, placed
        self.copied: list[Any] = []  # the originals of the arrays that were added to ``ready``

    def persistent_id(self, obj: Any) -> int | None:
        if (kind := type(obj)) in footprints.SCALARS:
            return None
        if (key := id(obj)) not in self._ready:
            if isinstance(obj, footprints.CODE) or kind is type(len):
                self._ready[key] = obj
            elif kind is np.ndarray and not obj.dtype.hasobject and key not in self._placed:
                self._ready[key] = obj.copy("K")
                self.copied.append(obj)
            elif devices.is_resident(obj):
                self._ready[key] = devices.copy(obj)
                self.copied.append(obj)
            else:
                return None
        return key

    def reducer_override(self, obj: Any) -> Any:
        return array_pickles.reduce(obj, self._placed.get(id(obj)))


class _Unpickler(pickle.Unpickler):
    ready: dict[int, Any]

    def persistent_load(self, key: int) -> Any:
        return self.ready[key]


class Copier:
    """Makes copies, of which later ones share with earlier ones too."""

    def __init__(self) -> None:
        self._copies: dict[int, Any] = {}  # by the original's id
        self._originals: list[Any] = []  # which must live while their ids are in use
        # Each span that has been copied, and a placement of its first item in the copy's memory.
        self._spans: list[tuple[Span, Placement | None]] = []

    def spare(self, footprint: Footprint) -> None:
        """Let later copies refer to these objects and this memory themselves."""
        self._copies |= footprint.objects
        self._spans += [(span, _as_placement(span, span.holder)) for span in footprint.spans]

    def _place(self, span: Span) -> Placement | None:
        """Find the span in memory that is copied already. Raises ValueError if only part is."""
        overlapped = [(it, placement) for it, placement in self._spans if it.overlaps(span)]
        for earlier, placement in overlapped:
            if placement and earlier.start <= span.start and span.stop <= earlier.stop:
                return Placement(
                    placement.region, placement.offset + span.address - earlier.address
                )
        if overlapped:
            raise ValueError("only a part of the array's memory has been copied")
        return None

    def copy(self, value: _T) -> _T:
        """Return the value itself if it cannot be pickled."""
        if type(value) in footprints.SCALARS:
            return value
        footprint = footprints.survey(value)
        spans = [it for it in footprint.spans if id(it.holder) not in self._copies]
        placed = {id(it.holder): at for it in spans if (at := self._place(it))}
        ready = self._copies | {id(at.region): at.region for at in placed.values()}
        placed |= footprints.place_in_regions(it for it in spans if id(it.holder) not in placed)
        regions = (at.region for at in placed.values() if not at.region.dtype.hasobject)
        ready |= {id(region): region for region in regions}
        pickler = _Pickler(file := io.BytesIO(), ready, placed)
        try:
            pickler.dump(value)
            file.seek(0)
            unpickler = _Unpickler(file)
            unpickler.ready = ready
            made: _T = unpickler.load()
        except Exception:
            return value  # A move or a save will report it.
        seen, loaded = pickler.memo.copy(), unpickler.memo.copy()
        self._copies = ready | {key: loaded[at] for key, (at, _) in seen.items() if at in loaded}
        self._originals += [seen, pickler.copied, footprint]
        for span in spans:
            key = id(span.holder)
            if at := placed.get(key):
                at = Placement(self._copies.get(id(at.region), at.region), at.offset)
            self._spans.append((span, at or _as_placement(span, self._copies.get(key))))
        return made


def relocate(values: list[Any], footprint: Footprint, chosen: dict[int, Any]) -> list[Any]:
    """Return the values, or copies of them all if a resident is not on the device chosen for it."""
    if all(it.device == chosen[id(it)] for it in footprint.residents):
        return values
    moved = {id(it): devices.copy(it, chosen[id(it)]) for it in footprint.residents}
    (copier := Copier()).spare(Footprint(moved, []))
    return copier.copy(values)


def _as_placement(span: Span, made: Any) -> Placement | None:
    """Give the memory of a copy as a region, if it is laid out as the span's and has no gaps."""
    memory = array_pickles.memory_of(made)
    if memory is None or memory.dtype.hasobject or not memory.flags.forc:
        return None
    if memory.strides != span.memory.strides:
        return None
    return Placement(np.asarray(_Region(memory, made)), 0)


class _Region:
    """Offers contiguous memory as bytes, and keeps its holder alive."""

    def __init__(self, memory: Any, holder: Any) -> None:
        self._holder = holder
        data = memory.__array_interface__["data"]
        self.__array_interface__ = {"shape": (memory.nbytes,), "typestr": "|u1", "data": data}


def copy_together(value: _T) -> _T:
    """Return a deep copy, whose parts share objects and memory as those of the value do.

    Functions and classes are not copied. A value that cannot be pickled is returned itself.
    """
    is_small = _core.is_plainly_unshared(value, 1000)  # a Copier is quicker for more items
    return copy.deepcopy(value) if is_small else Copier().copy(value)
