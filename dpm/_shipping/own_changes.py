"""What a receiver has changed itself, and keeps when the sender's values arrive."""

import functools
import pickle
import sys
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

from dpm._base import payloads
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
        self._values: dict[Place, Any] = {}
        self._seen: set[Place] = set()

    def record(
        self, holders: dict[Any, Any], streams: Iterable[Any], fn: Any, args: tuple[Any, ...]
    ) -> None:
        """Call ``fn``. ``holders`` are the script's modules and classes, by their numbers."""

        def flatten() -> dict[Place, Any]:
            every = holders | {name: it.module for name, it in modules.imported.items()}
            each = (places.flatten(holder, (root,), sign, True) for root, holder in every.items())
            return {place: it for found in each for place, it in found.items()}

        def list_states() -> dict[int, tuple[Any, bytes]]:
            every = [*streams, *generators.list_globals().values()]
            return {id(it): (it, pickle.dumps(it)) for it in every}

        modules.note_the_rest()
        known, before, states = set(modules.imported), flatten(), list_states()
        chosen, signer, modules.signer = interpreter_settings.describe(), modules.signer, sign
        try:
            fn(*args)
        finally:
            modules.signer = signer
        for name in modules.imported.keys() - known:
            before |= modules.imported[name].baseline
        changed = _list_differences(before, flatten())
        while isinstance(fn, functools.partial):
            fn = fn.func
        if isinstance(fn := getattr(fn, "__func__", fn), FunctionType):  # even to an equal value
            root = next(
                (n for n, it in holders.items() if vars(it) is fn.__globals__), fn.__module__
            )
            changed |= {(root, name) for name in sources.names_in(fn.__code__).assigned}
        for place in sorted(changed, key=len):
            self._values[place] = places.get(
                holders.get(place[0]) or sys.modules[place[0]], *place[1:]
            )
        self.settings = interpreter_settings.keep_changes(chosen)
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

    def put_back(self, variable: Place, find_holder: Callable[[Any], Any]) -> None:
        """Make the initializer's changes in a variable that has just arrived."""
        for place, value in self._values.items():
            if place[: len(variable)] == variable:
                holder = places.get(find_holder(place[0]), *place[1:-1])
                if holder is not ABSENT and (
                    len(place) == len(variable) or (isinstance(holder, dict) or places.parts_of(holder) is not None)
                ):
                    places.put(holder, place[-1], value)

    def keeps(self, place: Place, old: Any, new: Any) -> bool:
        """Whether a cell has changed a module's variable that the sender has left as it was."""
        if not self.heeds_cells or place in self._seen or place[0] not in modules.imported:
            return False
        self._seen.add(place)
        baseline = modules.imported[place[0]].baseline
        first = {it: sign for it, sign in baseline.items() if it[: len(place)] == place}

        def differs(value: Any) -> bool:
            holder = type("", (), {} if value is ABSENT else {place[-1]: value})
            return bool(_list_differences(first, places.flatten(holder, place[:-1], sign, True)))

        return type(place[-1]) is str and differs(old) and not differs(new)
