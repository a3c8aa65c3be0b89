"""Copying the first values of state, so that they share what the caller's values share.

``state(model=m)`` and then ``state(opt=o)`` give an optimiser of the copy of the model. That holds
for declarations with no step between them, which are the ones that no change can part.
"""

from typing import Any

import numpy as np
from dpm._base import equality, footprints
from dpm._base.copies import Copier
from dpm._base.errors import UsageError
from dpm._base.footprints import Footprint

Labelled = dict[str, Any]  # values, by the words with which a message names each


def _is_plain(value: Any) -> bool:
    """Whether it is mere data, which a program may well give to several fields to start from."""
    held = footprints.survey(value).objects.values()
    return all(isinstance(it, (np.ndarray, list, dict, set, bytearray)) for it in held)


def _without(footprint: Footprint, declared: Footprint) -> Footprint:
    objects = {key: it for key, it in footprint.objects.items() if key not in declared.objects}
    spans = [it for it in footprint.spans if not any(map(it.overlaps, declared.spans))]
    return Footprint(objects, spans)


class FirstValues:
    """What the declarations of one entry were given."""

    def __init__(self) -> None:
        self._given: Labelled = {}  # those that the declared data does not hold themselves
        self._copier, self._steps = Copier(), -1
        self._copied: set[str] = set()  # by that copier, which serves until the next step

    def note(self, label: str, value: Any) -> None:
        """A declaration has passed over this value, since the data has one already."""
        self._given.setdefault(label, value)

    def take(self, new: Labelled, declared: Labelled, steps: int, must_copy: bool) -> Labelled:
        """Return the values to hold. Without ``must_copy``, copy only to share with a copy."""
        if steps != self._steps or not self._copied <= declared.keys():
            self._copier, self._steps, self._copied = Copier(), steps, set()
        self._given = {label: it for label, it in self._given.items() if label in declared}
        held = footprints.survey(declared)
        own = _without(footprints.survey(new), held)
        given = _survey_each(self._given)
        if not footprints.is_plainly_unshared(*(self._given | new).values()):
            footprints.refuse_views_of_buffers(given | _survey_each(new))
        earlier = _find_sharers(own, given)
        if not earlier and not must_copy:
            return new
        copier, is_parted = self._copier, not self._copied.issuperset(earlier)
        if earlier and must_copy and _is_plain(new):
            if is_parted or not all(equality.same(self._given[k], declared[k]) for k in earlier):
                copier = Copier()
        elif is_parted:
            raise _refuse(new, earlier)
        copier.spare(held)
        try:
            if (made := copier.copy(new)) is new:  # one of them cannot be copied
                made = {label: copier.copy(it) for label, it in new.items()}
        except ValueError:
            sharers = earlier or _find_sharers(footprints.survey(new), _survey_each(declared))
            raise _refuse(new, sharers) from None
        self._given |= new
        if copier is self._copier:
            self._copied |= new.keys()
        return made


def _survey_each(values: Labelled) -> dict[str, Footprint]:
    return {label: footprints.survey(it) for label, it in values.items()}


def _find_sharers(footprint: Footprint, others: dict[str, Footprint]) -> list[str]:
    return [label for label, it in others.items() if footprints.shares(footprint, it)]


def _refuse(new: Labelled, earlier: list[str]) -> UsageError:
    return UsageError(
        f"{' and '.join(new)} cannot go on sharing an object or memory with {' and '.join(earlier)}"
        ", which was declared apart. Declare them in one call, as in world.state(a=a, b=b), or "
        "give the later one a copy of its own, as in copy.deepcopy(b)"
    )
