"""Unpickling definitions, each once, and again when a call has changed one."""

from __future__ import annotations

import importlib
import io
import pickle
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from dpm._base.errors import UsageError
from dpm._fingerprint.nodes import ABSENT
from dpm._shipping import (
    definitions,
    generators,
    originals,
    places,
    rebuilding,
)
from dpm._shipping.definitions import ROOT
from dpm._shipping.own_changes import OwnChanges
from dpm._shipping.places import Place
from dpm._shipping.watch import version_of


class _Loaded:
    def __init__(self) -> None:
        self.value: Any = None
        self.objects: Any = None  # the unpickler, and then its memo
        self.generators: list[tuple[Any, bytes]] = []
        self.borrowed: set[int] = set()  # the definitions that it refers into
        self.cache_mark: int | None = None
        self.refilled: Place | None = None  # of the original that it is

    def find(self, index: int) -> Any:
        return self.value if index == ROOT else self.list_objects()[index]

    def list_objects(self) -> dict[int, Any]:
        if isinstance(self.objects, pickle.Unpickler):
            self.objects = self.objects.memo.copy()
        return self.objects  # type: ignore[no-any-return]


class _Unpickler(pickle.Unpickler):
    persistent_load: Any


class Loader:
    def __init__(self, has_own_modules: bool, is_strict: bool, parent: Loader | None) -> None:
        self.has_own_modules, self._is_strict, self._parent = has_own_modules, is_strict, parent
        self.data: dict[int, Any] = {}
        self.own: OwnChanges = parent.own if parent else OwnChanges()
        self.loaded: dict[int, _Loaded] = {}
        self.on_borrow: Callable[[int, Any], None] | None = None
        self.streams: dict[int, list[int]] = {}  # the present call's, as in parcels.Function
        self.index = 0
        self._holders: set[int] = set()  # the definitions of the script's modules and classes
        self._loading: list[_Loaded] = []
        self._copied: set[int] = set()  # arrays that no variable may have as they came
        self._shared: dict[int, tuple[Any, int]] = {}
        self._refills: dict[Place, int] = {}

    def forget(self, number: int) -> None:
        self.data.pop(number, None)
        self.loaded.pop(number, None)
        self._copied.discard(number)
        self._shared.pop(number, None)

    def _bytes(self, number: int) -> Any:
        if isinstance(data := self.data[abs(number)], int):
            raise MemoryError(f"there is no memory for a value of {data} bytes")
        return (
            np.frombuffer(data, np.uint8).copy() if number < 0 or number in self._copied else data
        )

    def _shared_bytes(self, number: int) -> Any:
        """Functions that are bound to one array share a copy, until a call changes it."""
        if number > 0:
            return self._bytes(number)
        copy, version = self._shared.get(-number, (None, 0))
        if copy is None or version_of(copy.data) != version:
            copy = self._bytes(number)
            self._shared[-number] = copy, version_of(copy.data)
        return copy

    def _refer(self, reference: tuple[int | None, Any]) -> Any:
        number, index = reference
        if number is None:
            return originals.keep(index)
        if number == definitions.ITSELF:
            return index
        found = self._load(number).find(index)
        self._loading[-1].borrowed.add(number)
        if self.on_borrow and len(self._loading) == 1:
            self.on_borrow(number, found)
        return found

    def _open(self, sealed: Any, keeps_objects: bool) -> _Loaded:
        numbers, flags = definitions.read_seal(sealed)
        buffers = map(self._shared_bytes if keeps_objects else self._bytes, numbers)
        outer, made = rebuilding.receiver, _Loaded()
        self._loading.append(made)
        rebuilding.receiver = self
        try:
            if keeps_objects or flags:
                made.objects = _Unpickler(io.BytesIO(sealed), buffers=buffers)
                made.objects.persistent_load = self._refer
            made.value = (
                made.objects.load() if made.objects else pickle.loads(sealed, buffers=buffers)
            )
            if flags & definitions.HAS_SEQUEL:
                made.objects.load()
        finally:
            rebuilding.receiver = outer
            self._loading.pop()
        return made

    def unseal(self, sealed: Any) -> Any:
        return self._open(sealed, False).value

    def _load(self, number: int) -> _Loaded:
        if self._parent and number in self._parent.data and number not in self._holders:
            return self._parent._load(number)
        if number not in self.loaded:
            self.loaded[number] = made = self._open(self._bytes(number), True)
            if made.refilled and self._refills.setdefault(made.refilled, number) != number:
                self.reload({self._refills[made.refilled]})  # the same object, as it was
                self._refills[made.refilled] = number
            self.restart_streams(number)
        return self.loaded[number]

    def load(self, number: int) -> Any:
        return self._load(number).value

    def load_afresh(self, number: int) -> Any:
        self.loaded.pop(number, None)
        if not self._is_strict:  # an original may take the copy's parts, and be refilled again
            self.keep_pristine(number)
        self._loading[-1].borrowed.add(number)
        return self.load(number)

    def note_refill(self, place: Place) -> None:
        self._loading[-1].refilled = place

    def _holder(self, root: int | str) -> Any:
        if isinstance(root, str):
            return sys.modules.get(root) or importlib.import_module(root)
        self._holders.add(root)
        return self.load(root)

    def find(self, place: Place) -> Any:
        if (found := places.get(self._holder(place[0]), *place[1:])) is ABSENT:
            raise UsageError(f"this process has no {self._spell(place)}, as its sender has")
        return found

    def _spell(self, place: Place) -> str:
        return places.spell(self._holder(place[0]).__name__, place[1:])

    def note_generator(self, generator: Any, pickled: bytes, use: int | None) -> None:
        if use is None:
            self._loading[-1].generators.append((generator, pickled))
        else:
            generators.restart(generator, pickled, use)

    def restart_streams(self, number: int) -> None:
        held = self.loaded[number].generators if number in self.loaded else ()
        for (generator, pickled), use in zip(held, self.streams.get(number, ()), strict=False):
            if id(generator) not in self.own.generators:
                generators.restart(generator, pickled, use, self.index)

    def keep_pristine(self, number: int) -> None:
        """Let a later ``reload`` give a definition's arrays as they are now."""
        for it in set(definitions.read_seal(self.data[number])[0]) - self._copied:
            if it > 0:
                self._copied.add(it)
                self.data[it] = self._bytes(it)

    def with_borrowed(self, numbers: set[int]) -> set[int]:
        found = list(numbers)
        for number in found:
            found += self.loaded[number].borrowed.difference(found) if number in self.loaded else ()
        return set(found)

    def reload(self, numbers: set[int]) -> set[int]:
        """Have those and all that refer into them made anew when next needed. Returns them all."""
        while more := {n for n, it in self.loaded.items() if it.borrowed & numbers} - numbers:
            numbers = numbers | more
        for number in numbers:
            self.loaded.pop(number, None)
        return numbers
