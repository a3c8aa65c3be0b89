"""What it means when a cell or a job declares data that an earlier command has made.

A cell that is run again makes its own data afresh. Any other command shares the data, and is told
that its first values are ignored.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from dpm._base.stderr import say
from dpm._cluster.messages import Cell
from dpm._data.kind import Names
from dpm._data.kinds.array.blocks import Blocks
from dpm._world.entry import CACHED, Declaration, Entry

_SHARED_ALOUD = "array", "rows", "state"


@dataclass
class Makers:
    """It travels with the store."""

    cells: dict[tuple[str, str], Cell] = field(default_factory=dict)  # by a noun and a name
    declared: Names = field(default_factory=set)  # by the running command


def _is_rerun(maker: Cell, cell: Cell) -> bool:
    both_set_up = maker.is_setup and cell.is_setup
    return maker.key == cell.key and (both_set_up or maker.source != cell.source)


def _may_be_edit(maker: Cell, cell: Cell, declared: Declaration) -> bool:
    """Without a cell's identity, set-up code that gives an array new values counts as an edit."""
    is_unknown = not cell.is_identified and maker.source != cell.source
    is_array_anew = declared.noun == Blocks.noun and (declared.has_values or declared.is_reshaped)
    return is_unknown and maker.is_setup and cell.is_setup and is_array_anew


class Declarations:
    def __init__(self, entry: Entry, makers: Makers, cache: dict[str, Any]) -> None:
        self._entry, self._makers, self._cache = entry, makers, cache
        self._kinds = {kind.noun: kind for kind in entry.store.kinds}

    def _exists(self, noun: str, name: str) -> bool:
        return name in (self._cache if noun == CACHED else self._kinds[noun].names())

    def _forget(self, noun: str, name: str) -> None:
        if noun == CACHED:
            del self._cache[name]
            return
        self._kinds[noun].drop(name, is_replayed=False)
        self._entry.forget({(noun, name)})
        self._entry.note_data()

    def note_replayed(self, cell: Cell, declared: Declaration) -> None:
        """After a restart, it is the replayed set-up code that makes the data."""
        if not self._exists(*declared[:2]):
            self._makers.cells[declared[:2]] = cell

    def _note(self, cell: Cell | None, declared: Declaration, renewed: list[str]) -> None:
        noun, name = key = declared[:2]
        if key in self._makers.declared:
            return
        self._makers.declared.add(key)
        maker = self._makers.cells.get(key) if self._exists(noun, name) else None
        if cell and maker and (_is_rerun(maker, cell) or _may_be_edit(maker, cell, declared)):
            if maker.key != cell.key:  # the old code is replayed too, perhaps with another shape
                self._entry.store.dropped.setdefault(name, 0)
            self._forget(noun, name)
            renewed.append(f"{noun} {name!r}")
        elif maker and declared.has_values and noun in _SHARED_ALOUD and self._entry.rank == 0:
            what = "the first value given here" if noun == "state" else "its init"
            say(
                f"{noun} {name!r} exists already and keeps its values, so {what} is ignored. "
                f"To start afresh, first call world.drop({name!r})"
            )
        if cell and (not self._exists(noun, name) or (maker and maker.key == cell.key)):
            self._makers.cells[key] = cell._replace(definitions={})

    @contextlib.contextmanager
    def following(self, cell: Cell | None) -> Iterator[None]:
        """Follow a cell, or with None a job."""
        renewed: list[str] = []
        self._entry.on_declaration = lambda declared: self._note(cell, declared, renewed)
        try:
            yield
        finally:
            self._entry.on_declaration = None
            if renewed and self._entry.rank == 0:
                say(f"declared afresh, without the old values: {', '.join(renewed)}")
