"""What a receiver has changed itself, and keeps when the sender's values arrive."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

from dpm._base import payloads
from dpm._base.errors import UsageError
from dpm._fingerprint import sources
from dpm._fingerprint.nodes import ABSENT, ATOMS, same_atoms
from dpm._shipping import generators, interpreter_settings, modules, places
from dpm._shipping.places import Place


def sign(value: Any) -> Any:
    """What changes with the value, and is the same for a copy."""
    if type(value) in ATOMS:
        return value
    return "checksum", payloads.checksum(value) or id(value)


def _list_differences(old: dict[Place, Any], new: dict[Place, Any]) -> set[Place]:
    """Return the outermost places that differ. A list that has another length counts as one."""
    found = set[Place]()
    for place in old.keys() | new.keys():
        if not same_atoms(old.get(place, ABSENT), new.get(place, ABSENT)):
            is_resized = new.get(place[:-1]) is list and (place in old) != (place in new)
            found.add(place[:-1] if is_resized else place)
    return {it for it in found if found.isdisjoint(it[:n] for n in range(1, len(it)))}


class OwnChanges:
    def __init__(self) -> None:
        self.settings: set[str] = set()
        self.generators: dict[int, Any] = {}  # that the initializer has seeded or drawn from
        self.heeds_cells = False
        self.altered: dict[Place, Any] = {}  # the first sign of what it has changed inside
        self._values: dict[Place, Any] = {}
        self._tails: dict[Place, list[Any]] = {}  # what it has appended to lists

    def record(
        self, holders: dict[Any, Any], streams: Iterable[Any], fn: Any, args: tuple[Any, ...]
    ) -> None:
        """Call ``fn``. ``holders`` are the script's modules and classes, by their numbers."""

        def flatten(sign: Callable[[Any], Any] = sign) -> dict[Place, Any]:
            every = holders | {name: it.module for name, it in modules.imported.items()}
            each = (places.flatten(holder, (root,), sign) for root, holder in every.items())
            return {place: it for found in each for place, it in found.items()}

        def list_states() -> dict[int, tuple[Any, bytes]]:
            every = [*streams, *generators.list_globals().values()]
            return {id(it): (it, generators.save(it)) for it in every}

        modules.note_the_rest()
        known, before, states = set(modules.imported), flatten(), list_states()
        identities = flatten(id)
        signer, modules.signer = modules.signer, sign
        try:
            with interpreter_settings.keeping_changes(self.settings):
                fn(*args)
        finally:
            modules.signer = signer
        for name in modules.imported.keys() - known:
            before |= modules.imported[name].baseline
        changed, assigned = _list_differences(before, after := flatten()), set[Place]()
        while isinstance(fn, functools.partial):
            fn = fn.func
        if isinstance(fn := getattr(fn, "__func__", fn), FunctionType):  # even to an equal value
            root = next(
                (n for n, it in holders.items() if vars(it) is fn.__globals__), fn.__module__
            )
            assigned = {(root, name) for name in sources.names_in(fn.__code__).assigned}
        for place in sorted(changed | assigned, key=len):
            value = places.get(holders.get(place[0]) or sys.modules[place[0]], *place[1:])
            is_list = before.get(place) is list is type(value) and place not in assigned
            old = (
                {at: it for at, it in before.items() if at[: len(place)] == place}
                if is_list
                else {}
            )
            if old and all(same_atoms(it, after.get(at, ABSENT)) for at, it in old.items()):
                self._tails[place] = value[sum(at[:-1] == place for at in old) :]
            else:
                self._values[place] = value
                is_inside = identities.get(place) == id(value) and place not in assigned
                if is_inside and not generators.is_generator(type(value)):
                    self.altered[place] = before[place]
        self.generators = {
            key: it
            for key, (it, state) in list_states().items()
            if state != states.get(key, (0, state))[1]
        }

    def covers(self, place: Place) -> bool:
        """Whether the initializer has set that place, or one that holds it."""
        return bool(self._values) and any(
            place[:n] in self._values for n in range(2, len(place) + 1)
        )

    def check(self, place: Place, arrived: Any) -> None:
        """Refuse the sender's change inside a value, if the initializer has made another."""
        own = self._values[place]
        if arrived is not own and sign(arrived) not in (self.altered[place], sign(own)):
            name = places.spell(place[0] if type(place[0]) is str else "__main__", place[1:])
            raise UsageError(
                f"both the initializer and the script have changed {name} in place, and dpm cannot "
                "merge the changes. Let the initializer assign a new value to a variable of its own"
            )

    def put_back(self, find_holder: Callable[[Any], Any]) -> None:
        """Make the initializer's changes again, in the values that have arrived since."""
        for place, tail in self._tails.items():
            listed = places.get(find_holder(place[0]), *place[1:])
            if type(listed) is list and not set(map(id, tail)) <= set(map(id, listed)):
                listed += tail
        for place in self.altered:
            if (arrived := places.get(find_holder(place[0]), *place[1:])) is not ABSENT:
                self.check(place, arrived)
        for place, value in self._values.items():
            with contextlib.suppress(Exception):  # what held it is gone
                places.put(places.get(find_holder(place[0]), *place[1:-1]), place[-1], value)

    def keeps(self, place: Place) -> bool:
        """Whether a cell has changed a module's variable before the sender's first came."""
        if not self.heeds_cells or place[0] not in modules.imported:
            return False
        noted = modules.imported[place[0]]
        value = places.get(noted.module, *place[1:])
        holder = type("", (), {} if value is ABSENT else {place[-1]: value})
        first = {at: it for at, it in noted.baseline.items() if at[: len(place)] == place}
        return bool(_list_differences(first, places.flatten(holder, place[:-1], sign)))
