"""Keeping set-up code that runs again from changing the declared data a second time."""

import contextlib
from collections.abc import Iterator
from typing import Any

from dpm._base.copies import copy_together
from dpm._base.errors import UsageError, refusal
from dpm._data.kind import Kind
from dpm._data.kinds.array.blocks import Blocks
from dpm._data.kinds.items import holdings as items
from dpm._world.entry import Entry

_ABSENT = object()


@contextlib.contextmanager
def keeping_data(entry: Entry) -> Iterator[None]:
    """Put back what the code within this changes of the data that there is now, but for ghosts."""
    known, saved = entry.store.names(), dict[tuple[type, str], tuple[int, Any]]()

    def save(kind: Kind[Any], name: str) -> None:
        if isinstance(kind, Blocks) and name in kind.set_aside:  # it is one that has been dropped
            return
        if (kind.noun, name) in known and (type(kind), name) not in saved:
            value = (
                kind.present(name).local if isinstance(kind, Blocks) else kind.get(name, _ABSENT)
            )
            copy = value if value is _ABSENT else copy_together(value)
            saved[type(kind), name] = kind.checksum(name), copy

    holdings = entry.data[items.Holdings]
    held = {name: holdings.take(name) for name in list(holdings)}
    entry.on_use = save
    try:
        yield
    finally:
        entry.on_use = None
    for (form, name), (checksum, value) in saved.items():
        kind = entry.data[form]
        if name not in kind or kind.checksum(name) == checksum:
            continue
        if value is _ABSENT:  # a tally to which this member had added nothing
            del kind[name]
        elif not isinstance(kind, Blocks):
            kind[name] = value
        elif kind.present(name).local.shape == value.shape:  # or it has moved to other boxes
            kind[name].local[...] = value
    for name in (it for it in held if it in holdings.bound):
        items.put(entry, name, held[name], holdings.bound[name])
    for loadable in entry.loadable:
        if problem := loadable.mend(entry, loadable.unlike | entry.store.scratch_paths):
            raise refusal(UsageError(problem))
