"""A member's lasting variables, and the code that builds them."""

import contextlib
import functools
import marshal
import sys
import types
from typing import Any

from dpm._base.stderr import say
from dpm._cluster import wire
from dpm._cluster.messages import Cell, Put
from dpm._cluster.prelude import Prelude
from dpm._cluster.shipping import Unpacker
from dpm._cluster.wire import Packed
from dpm._shipping import modules
from dpm._shipping.interpreter_settings import remember_source
from dpm._world.frames import call_function


class Namespace:
    def __init__(self) -> None:
        self.module = types.ModuleType("__main__")
        self.variables = vars(self.module)
        self.unpacker = Unpacker(self.variables)
        self._received: dict[str, tuple[Packed, int]] = {}  # each value's parcel, and its id()
        self._defined: dict[str, bytes] = {}
        self._update = b""
        self._is_initialised = False
        self.replaying: int | None = None  # the index of that step of the prelude

    def catch_up(self, prelude: Prelude) -> None:
        """Apply the latest Update. A failed setting is only printed, or all commands would fail."""
        parcel, initializer, versions = prelude.update or (b"", b"", {})
        if parcel != self._update:
            self._update = parcel
            outdated = {name for name, it in versions.items() if modules.is_outdated(name, it)}
            try:
                self.unpacker.update(parcel)
            except Exception as error:
                say(f"what the caller has set in its modules did not all arrive: {error!r}")
            if outdated:
                self._follow_reload(outdated)
        if initializer and not self._is_initialised:
            self.unpacker.initialise(initializer)
            self._is_initialised = True

    def _follow_reload(self, names: set[str]) -> None:
        """Replace what `from module import name` has bound, here and in the caller's functions."""
        self._defined.clear()
        for name, value in list(self.variables.items()):
            if isinstance(value, (type, types.FunctionType)) and value.__module__ in names:
                home = sys.modules.get(value.__module__)
                self.variables[name] = getattr(home, value.__qualname__, value)

    def define(self, definitions: dict[str, bytes]) -> None:
        for name, parcel in definitions.items():
            if self._defined.get(name) != parcel or name not in self.variables:
                self.unpacker.define({name: self.unpacker.unpack(parcel)})
                self._defined[name] = parcel

    def execute(self, cell: Cell) -> Any:
        """Run the cell, and return the value of its last expression."""
        self.define(cell.definitions)
        remember_source(cell.filename, [f"{line}\n" for line in cell.source.split("\n")])
        body, last = marshal.loads(cell.code)
        call_function(exec, body, self.variables)
        return last and call_function(eval, last, self.variables)

    def put(self, put: Put) -> None:
        self.variables[put.name] = self.unpacker.unpack(put.parcel)
        self._received[put.name] = put.parcel, id(self.variables[put.name])

    def _has(self, put: Put) -> bool:
        return put.name in self._received and wire.is_same(self._received[put.name][0], put.parcel)

    def reassigned(self, prelude: Prelude) -> list[str]:
        """The caller's values that a cell has replaced on this member."""
        names = (s.name for s in prelude.steps if isinstance(s, Put) and self._has(s))
        return [name for name in names if id(self.variables.get(name)) != self._received[name][1]]

    def get(self, name: str) -> Packed | None:
        first, *attributes = name.split(".")
        if first not in self.variables:
            return None
        value = functools.reduce(getattr, attributes, self.variables[first])
        return self.unpacker.pack(name, value)

    def replay(self, prelude: Prelude) -> None:
        """Bring a newcomer up to date, and give every member fresh handles."""
        self.catch_up(prelude)
        # These come first, so that set-up code sees on newcomers what it sees on survivors.
        # Unpickling one may have to wait for set-up code, though.
        for name, parcel in prelude.definitions.items():
            with contextlib.suppress(Exception):
                self.define({name: parcel})
        puts = [(i, step) for i, step in enumerate(prelude.steps) if isinstance(step, Put)]
        for _, put in puts:
            with contextlib.suppress(Exception):
                if not self._has(put):
                    self.put(put)
        for index, step in enumerate(prelude.steps):
            self.replaying = index
            if isinstance(step, Put):
                if not self._has(step):
                    self.put(step)
                continue
            later = [(put, self.variables.get(put.name)) for i, put in puts if i > index]
            self.execute(step)
            for put, before in later:
                if self.variables.get(put.name) is not before:
                    self.put(put)
        self.replaying = None
