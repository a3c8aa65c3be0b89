"""Packing calls as they are at ``submit`` or ``map``."""

import collections
import pickle
import weakref
from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any, NamedTuple, NoReturn

from dpm import _core
from dpm._executor import parcels
from dpm._shipping import definitions, generators, rebuilding, results
from dpm._shipping.definitions import (
    ARGUMENTS,
    Call,
    Definition,
    Known,
)
from dpm._shipping.scopes import Need
from dpm._shipping.sender import Sender, Shipment, State
from dpm._shipping.watch import Watch

_MOST_KEPT, _MOST_LARGE_KEPT = 64, 4  # functions that no task needs at present


class _Packed:
    """A function. It lasts no longer than its tasks, unless it holds nothing of the user's."""

    def __init__(self, fn: Any, shipment: Shipment, definition: Definition) -> None:
        packed, state = shipment.packed, shipment.state
        self._objects = objects = packed.list_objects()
        self._known = state.roots
        self.fn, self.state, self.bindings = fn, state, packed.bindings
        self.generators = [*state.generators, (definition.number, packed.generators)]
        self.has_generators = bool(state.generators or packed.generators)
        self.definitions = [state.definition, definition]
        can_change = bool(objects or packed.references)
        states = (state.definition.number,)
        self.parcel = parcels.Function(
            states, definition.number, can_change, bool(self.bindings or packed.has_cache), {}
        )
        self.watch: Watch | None = None

    def list_known(self) -> Known:
        """Return the objects that an argument may share with the function or with its globals."""
        if self._objects:
            own = {k: (it, self.definitions[1], n) for k, (n, it) in self._objects.items()}
            self._known, self._objects = self._known | own, {}
        return self._known


class Function(NamedTuple):
    packed: _Packed
    parcel: parcels.Function


class Items(NamedTuple):
    """The arguments of calls that follow one another."""

    data: bytes
    starts: Any  # of each in the data, and the end of the last
    classes: bytes
    function: parcels.Function
    definitions: list[Definition]
    arrays: list[Definition]  # which only the last call needs
    keeps: Any  # what must live until the calls are over, such as a manager's proxy

    @property
    def length(self) -> int:
        return len(self.starts) - 1


class _NotPlain(Exception):
    pass


def _refuse(value: Any) -> NoReturn:
    raise _NotPlain


def _count_uses(held: Iterable[tuple[int, list[Any]]]) -> dict[int, list[int]]:
    return {number: [generators.count_use(it) for it in its] for number, its in held if its}


class TaskPacker:
    def __init__(self, initializer: Callable[..., Any] | None, initargs: tuple[Any, ...]) -> None:
        self.sender = sender = Sender(is_for_tasks=True, has_initializer=initializer is not None)
        first = sender.ship({"the initializer": initializer, "initargs": initargs})
        self._needs = list(first.packed.needs)  # what it has made may use them in any task
        data = definitions.gather([first.definition, first.state.definition])
        own = first.definition.uses.keys() - first.state.definition.uses.keys() | {first.definition}
        numbers = first.state.definition.number, first.definition.number
        self.setup = pickle.dumps((data, *numbers, [it.number for it in own]), 5)
        self._keeps = first.packed.proxies
        self._functions = weakref.WeakValueDictionary[Any, _Packed]()
        self._kept = collections.OrderedDict[Any, tuple[Definition, _Packed | None]]()
        self._state: State | None = None
        self._reloads = 0

    def _keep(self, key: Any, shipment: Shipment, fn: Any) -> _Packed:
        """A worker need not unpickle again a function whose pickle is the same."""
        sealed = shipment.definition.data
        if self._reloads != self.sender.reloads:
            self._reloads = self.sender.reloads
            self._kept.clear()
        definition = self._kept.pop(sealed, (shipment.definition,))[0]
        was_pending = key in self._functions
        made = self._functions[key] = _Packed(fn, shipment, definition)
        is_light = not (made.parcel.can_change or isinstance(fn, MethodType))
        if is_light or was_pending:
            made.watch = Watch(None if is_light else (fn, shipment.packed.bases), made.bindings)
        self._kept[sealed] = definition, made if is_light else None
        if shipment.packed.buffers or len(sealed) >= _core.LARGE_BYTES:  # type: ignore[arg-type]
            large = [
                it
                for it in self._kept
                if len(it) >= _core.LARGE_BYTES or definitions.read_seal(it)[0]
            ]
            for other in large[:-_MOST_LARGE_KEPT]:
                del self._kept[other]
        if len(self._kept) > _MOST_KEPT:
            self._kept.popitem(last=False)
        return made

    def pack_function(self, fn: Any) -> Function:
        sender = self.sender
        key = (id(fn.__self__), id(fn.__func__)) if type(fn) is MethodType else id(fn)
        with sender.lock:
            packed = self._functions.get(key)
            if not (
                packed
                and packed.watch
                and not packed.watch.has_changed()
                and sender.is_current(packed.state)
            ):
                packed = self._keep(key, sender.ship({"": fn}, self._needs), fn)
            if packed.state is not self._state:
                self._state = packed.state
                for text in sender.list_edits(packed.state.reach):
                    sender.warn_once(text)
            if not packed.has_generators:
                return Function(packed, packed.parcel)
            return Function(packed, packed.parcel._replace(streams=_count_uses(packed.generators)))

    def pack_call(self, fn: Any, item: Any) -> Items:
        function = self.pack_function(fn)
        packed = function.packed
        try:  # most calls have plain arguments, and this is the quick way
            data, _, _ = _core.pack_items(
                [item], 1, bytearray(16), _refuse, _refuse, packed.list_known()
            )
        except _NotPlain:
            return self.pack_items(function, [item], 1, may_fail=True)
        return Items(data, (0, len(data)), b"", function.parcel, packed.definitions, [], packed)

    def pack_items(
        self, function: Function, items: Iterable[Any], most: int, may_fail: bool
    ) -> Items:
        """Take a batch's worth. Unless it ``may_fail``, an item's error is raised by its call."""
        sender, known = self.sender, function.packed.list_known()
        needs, uses, arrays, keeps = (
            dict[Need, None](),
            list[Definition](),
            list[Definition](),
            [function],
        )
        progress, fields = parcels.make_progress()

        def seal(item: Any) -> bytes:
            with sender.lock:
                sender.catalogue.uses_of_call.clear()
                try:
                    packed, sealed = sender.variables.pack(item, ARGUMENTS, known)
                except Exception as error:
                    if may_fail:
                        raise
                    failing = Call(rebuilding.fail, error.with_traceback(None))
                    packed, sealed = sender.variables.pack(failing, ARGUMENTS, {})
            needs.update(packed.needs)
            keeps.extend(packed.proxies)
            (arrays if packed.buffers else uses).extend(packed.uses)
            fields[parcels.IS_LAST] = bool(packed.buffers)
            return sealed

        data, starts, classes = _core.pack_items(
            items, most, progress, results.is_plain, seal, known
        )
        sealed, parcel = seal(classes) if classes else b"", function.parcel
        if needs:
            with sender.lock:
                state = sender.state_for(needs)
                streams = _count_uses(it for it in state.generators if it[0] not in parcel.streams)
            states = state.definition.number, *parcel.states
            parcel = parcel._replace(states=states, streams=parcel.streams | streams)
            uses = [*dict.fromkeys(uses), state.definition]
        return Items(
            data,
            memoryview(starts).cast("Q"),
            sealed,
            parcel,
            function.packed.definitions + uses,
            arrays,
            keeps,
        )
