"""Finding the objects and the memory that values hold, and so what they share."""

import array
import datetime
import decimal
import enum
import fractions
import itertools
import pathlib
import pickle
import re
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from dpm import _core
from dpm._base import array_pickles, devices, payloads
from dpm._base.array_pickles import Placement
from dpm._base.errors import UsageError
from numpy.typing import NDArray

_K = TypeVar("_K")

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
# What a copy refers to, as one by copy.deepcopy does.
CODE = type, types.FunctionType, types.ModuleType, types.CodeType, payloads.CACHED, property
IMMUTABLE = (
    *(*SCALARS, *CODE, tuple, frozenset, range, slice, types.BuiltinFunctionType, types.MethodType),
    *(np.dtype, np.number, np.bool_, np.datetime64, np.ufunc, type(np.ma.masked), enum.Enum),
    *(datetime.date, datetime.time, datetime.timedelta, datetime.tzinfo, re.Pattern),
    *(decimal.Decimal, fractions.Fraction, pathlib.PurePath, types.EllipsisType),
)
_TORCH_CONSTANTS = "dtype", "device", "layout", "qscheme", "memory_format"
_ALIGNMENT = 16
_MOST_PAIRS = 2000  # that are tested in a run of interleaved arrays, before all count as sharing
_MOST_WORK = 10_000  # for one such test


class Span(NamedTuple):
    """The addresses between which an array or a tensor's storage has its items."""

    start: int
    stop: int
    memory: NDArray[Any]
    holder: Any

    @classmethod
    def of(cls, holder: Any) -> "Span | None":
        memory = array_pickles.memory_of(holder)
        if memory is None or not memory.nbytes or holder is np.ma.masked:
            return None
        start = stop = memory.__array_interface__["data"][0]
        for length, stride in zip(memory.shape, memory.strides, strict=True):
            if stride < 0:
                start += (length - 1) * stride
            else:
                stop += (length - 1) * stride
        return cls(start, stop + memory.itemsize, memory, holder)

    @property
    def address(self) -> int:
        """That of the first item, which a negative stride puts above ``start``."""
        return int(self.memory.__array_interface__["data"][0])

    def overlaps(self, other: "Span") -> bool:
        if self.stop <= other.start or other.stop <= self.start:
            return False
        try:
            return np.shares_memory(self.memory, other.memory, _MOST_WORK)  # type: ignore[arg-type]
        except RuntimeError:  # TooHardError, whose module depends on NumPy's version
            return True


class Footprint(NamedTuple):
    objects: dict[int, Any]  # by id, those that can change
    spans: list[Span]
    residents: Sequence[Any] = ()  # on devices, in a pickle's order


def can_change(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, IMMUTABLE):
        return False
    if kind.__module__ == "torch" and kind.__name__ in _TORCH_CONSTANTS:
        return False
    return not getattr(getattr(kind, "__dataclass_params__", None), "frozen", False)


class _Surveyor(pickle.Pickler):
    """Visits what a pickle would hold, but for the items of arrays."""

    def __init__(self) -> None:
        super().__init__(types.SimpleNamespace(write=id), 5)
        self.spans: list[Span] = []
        self.residents: list[Any] = []

    def reducer_override(self, obj: Any) -> Any:
        if obj is tuple:
            return NotImplemented
        if isinstance(obj, IMMUTABLE) and not isinstance(obj, (tuple, frozenset, types.MethodType)):
            return tuple, ()
        if devices.is_resident(obj):
            self.residents.append(obj)
            return tuple, ()
        if span := Span.of(obj):
            self.spans.append(span)
            parts: list[Any] = []
            if type(obj) is not np.ndarray and isinstance(obj, np.ndarray):
                parts += array_pickles.attributes_of(obj).values()
            if span.memory.dtype.hasobject:
                parts.append(span.memory.tolist())
            return tuple, (), parts
        return array_pickles.reduce(obj)


def is_plainly_unshared(*values: Any) -> bool:
    """A quick test of scalars, arrays, lists and dicts. Where it fails, only a survey can tell."""
    return _core.is_plainly_unshared(values)


def find_spans(value: Any) -> list[Span]:
    """Return what ``exact_pickles.dumps`` needs to keep the value's memory shared."""
    return [] if is_plainly_unshared(value) else survey(value).spans


def survey(value: Any) -> Footprint:
    """A value that cannot be pickled has no footprint. A move or a save will report it."""
    if type(value) in SCALARS:
        return Footprint({}, [])
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return Footprint({id(value): value}, [span] if (span := Span.of(value)) else [])
    surveyor = _Surveyor()
    try:
        surveyor.dump(value)
    except Exception:
        return Footprint({}, [])
    seen = surveyor.memo.copy().items()
    objects = {key: it for key, (_, it) in seen if type(it) not in SCALARS and can_change(it)}
    return Footprint(objects, surveyor.spans, surveyor.residents)


def _runs(spans: Iterable[Span]) -> Iterator[list[Span]]:
    """Give the groups of several spans whose bounds overlap."""
    run: list[Span] = []
    stop = 0
    for span in sorted(spans, key=lambda span: span.start):
        if span.start >= stop:
            if len(run) > 1:
                yield run
            run = []
        run.append(span)
        stop = max(stop, span.stop)
    if len(run) > 1:
        yield run


def find_overlaps(spans: Iterable[Span]) -> Iterator[list[Span]]:
    """Give the groups that share memory. Two columns of a matrix are no such group."""
    for run in _runs(spans):
        pairs = enumerate(itertools.combinations(run, 2))
        if any(count > _MOST_PAIRS or a.overlaps(b) for count, (a, b) in pairs):
            yield run


def shares(a: Footprint, b: Footprint) -> bool:
    if not a.objects.keys().isdisjoint(b.objects):
        return True
    views = devices.find_views([*a.residents, *b.residents])
    if any(id(x) in a.objects and id(y) in b.objects for x, y in views):
        return True
    own = set(map(id, a.spans))
    return any(
        mine.overlaps(theirs)
        for run in _runs(a.spans + b.spans)
        for mine, theirs in itertools.product(
            [it for it in run if id(it) in own], [it for it in run if id(it) not in own]
        )
    )


def find_sharers(footprints: Mapping[_K, Footprint]) -> list[_K]:
    """Return the keys of those that share something with another."""
    found: set[_K] = set()
    owners: dict[int, _K] = {}
    for key, footprint in footprints.items():
        for shared in owners.keys() & footprint.objects.keys():
            found |= {key, owners[shared]}
        owners |= dict.fromkeys(footprint.objects, key)
    keys = {id(span): key for key, it in footprints.items() for span in it.spans}
    for group in find_overlaps(span for it in footprints.values() for span in it.spans):
        if len(sharers := {keys[id(span)] for span in group}) > 1:
            found |= sharers
    return [key for key in footprints if key in found]


def find_exporter(memory: Any) -> Any:
    """Return the object at the end of a chain of views."""
    while isinstance(memory, (np.ndarray, np.void, memoryview)):
        memory = memory.obj if isinstance(memory, memoryview) else memory.base
    return memory


def refuse_views_of_buffers(footprints: Mapping[str, Footprint]) -> None:
    """The copy of a bytearray, an array.array or a CuPy array cannot lie in a region.

    The keys are labels.
    """
    for pair in devices.find_views(it for each in footprints.values() for it in each.residents):
        labels = (key for key, it in footprints.items() if it.objects.keys() & set(map(id, pair)))
        raise UsageError(
            f"in {' and '.join(labels)}, two arrays on a device share memory, which dpm cannot "
            "keep so. Declare only the whole array, and take its views after the declaration"
        )
    for label, footprint in footprints.items():
        exporters = (find_exporter(span.holder) for span in footprint.spans)
        for buffer in (it for it in exporters if isinstance(it, (bytearray, array.array))):
            for owner in (key for key, it in footprints.items() if id(buffer) in it.objects):
                raise UsageError(
                    f"{owner} holds a {type(buffer).__name__} object, and an array in {label} is "
                    "a view of it, which dpm cannot keep so. Declare only one of the two, and "
                    "make the other from it where you need it"
                )


def fit_one_region(group: list[Span]) -> bool:
    """A region holds bytes or references, but not both."""
    dtypes = [span.memory.dtype for span in group]
    return all(it.kind == "O" for it in dtypes) or not any(it.hasobject for it in dtypes)


def place_in_regions(spans: Iterable[Span]) -> dict[int, Placement]:
    """Copy the memory of each group that shares some, and give by id each holder's place in it."""
    placements = {}
    for group in filter(fit_one_region, find_overlaps(spans)):
        start = group[0].start - group[0].start % _ALIGNMENT
        item = np.dtype(object if group[0].memory.dtype.hasobject else np.uint8)
        region = np.zeros((max(span.stop for span in group) - start) // item.itemsize, item)
        filled = 0
        for span in group:
            memory, offset = span.memory, span.address - start
            if span.stop > filled:
                np.ndarray(memory.shape, memory.dtype, region, offset, memory.strides)[...] = memory
            if memory.flags.forc:
                filled = max(filled, span.stop)
            placements[id(span.holder)] = Placement(region, offset)
    return placements
