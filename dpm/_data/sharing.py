"""Carrying what fields of state and kept attributes share, which their own pickles would part.

Those that share an object or memory are pickled once more, all together.
"""

from collections.abc import Iterable
from typing import Any

from dpm._base import footprints, frameworks
from dpm._base.errors import UsageError
from dpm._data import packing
from dpm._data.datum import Datum
from dpm._data.kind import Kind
from dpm._data.kinds.state import Values

KIND = "shared"  # in place of a kind's noun


def _replicated(kinds: Iterable[Kind[Any]]) -> dict[str, Values]:
    return {kind.noun: kind for kind in kinds if isinstance(kind, Values)}


def pack(kinds: Iterable[Kind[Any]]) -> list[Datum]:
    holders = _replicated(kinds)
    values = {(noun, name): kind[name] for noun, kind in holders.items() for name in sorted(kind)}
    if footprints.is_plainly_unshared(*values.values()):
        return []
    found = {key: footprints.survey(it) for key, it in values.items()}
    labels = {(noun, name): holders[noun].field.format(name) for noun, name in values}
    footprints.refuse_views_of_buffers({labels[key]: it for key, it in found.items()})
    owners = {id(span): key for key, it in found.items() for span in it.spans}
    for group in footprints.find_overlaps(span for it in found.values() for span in it.spans):
        if not footprints.fit_one_region(group):
            keys = dict.fromkeys(owners[id(span)] for span in group)
            raise UsageError(
                f"in {' and '.join(labels[key] for key in keys)}, "
                "records that hold Python objects share memory, and dpm cannot keep them so. "
                "Declare only the whole array, and take its views after the declaration"
            )
    if not (sharers := footprints.find_sharers(found)):
        return []
    return packing.pack(KIND, "", {key: values[key] for key in sharers}, "the state")


def unpack(kinds: Iterable[Kind[Any]], data: list[Datum]) -> None:
    """Replace the values that the kinds have unpacked one by one."""
    holders = _replicated(kinds)
    for kind in holders.values() if frameworks.is_any_in_use() else ():
        kind.unplaced, kind.peers = set(kind), list(holders.values())
    for _, sharers in packing.unpack(data):
        for (noun, name), value in sharers.items():
            if name in holders[noun]:  # a cluster's job saves only its own
                holders[noun][name] = value
