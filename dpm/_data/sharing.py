"""Carrying what fields of state and kept attributes share, which their own pickles would part.

Those that share an object or memory are pickled once more, all together.
"""

from collections.abc import Iterable
from typing import Any

from dpm._base import exact_pickles, footprints, payloads
from dpm._base.errors import UsageError
from dpm._base.footprints import Span
from dpm._data.kind import Kind
from dpm._data.kinds.state import Values

KEY = "shared"  # of that pickle, among the summaries and in values.pickle


def _replicated(kinds: Iterable[Kind[Any]]) -> dict[str, Values]:
    return {kind.noun: kind for kind in kinds if isinstance(kind, Values)}


def summarize(kinds: Iterable[Kind[Any]]) -> bytes | None:
    """Return the pickle, if anything is shared."""
    holders = _replicated(kinds)
    values = {(noun, name): kind[name] for noun, kind in holders.items() for name in sorted(kind)}
    if footprints.is_plainly_unshared(*values.values()):
        return None
    found = {key: footprints.survey(it) for key, it in values.items()}
    owners = {id(span): key for key, it in found.items() for span in it.spans}
    for group in footprints.find_overlaps(span for it in found.values() for span in it.spans):
        if not footprints.fit_one_region(group):
            keys = dict.fromkeys(owners[id(span)] for span in group)
            raise UsageError(
                f"in {' and '.join(holders[noun].field.format(name) for noun, name in keys)}, "
                "records that hold Python objects share memory, and dpm cannot keep them so. "
                "Declare only the whole array, and take its views after the declaration"
            )
    if not (sharers := footprints.find_sharers(found)):
        return None
    spans = [span for key in sharers for span in found[key].spans]
    return exact_pickles.dumps({key: values[key] for key in sharers}, "the state", spans)


def restore(kinds: Iterable[Kind[Any]], pickled: bytes | None) -> None:
    """Replace the values that the kinds have loaded one by one."""
    holders = _replicated(kinds)
    for (noun, name), value in payloads.loads(pickled).items() if pickled else ():
        if name in holders[noun]:  # a cluster's job saves only its own
            holders[noun][name] = value


def find_spans(kinds: Iterable[Kind[Any]]) -> list[Span]:
    """Return what ``exact_pickles.dumps`` needs for a pickle of the whole store."""
    return footprints.find_spans([[*kind.values()] for kind in _replicated(kinds).values()])
