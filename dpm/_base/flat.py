"""Large containers of plain values, which C pickles and hashes. See flat_functions.c."""

from typing import Any

import xxhash
from dpm import _core

LEAST_ITEMS = 257
_MOST_REMEMBERED = 64

_digests: dict[int, int] = {}  # by a dict's version, which no other state of any dict has


def _pickle(value: Any, may_repeat: bool) -> tuple[bytes | None, int | None]:
    version = _core.dict_version(value)
    if (pickled := _core.pickle_flat(value, may_repeat)) is None:
        return None, None
    total = xxhash.xxh3_64_intdigest(pickled)
    if version is not None and version == _core.dict_version(value):
        if len(_digests) >= _MOST_REMEMBERED:
            _digests.clear()
        _digests[version] = total
    return pickled, total


def is_candidate(value: Any) -> bool:
    return type(value) in (dict, list, tuple) and len(value) >= LEAST_ITEMS


def dumps(value: Any) -> bytes | None:
    """Return None also if it may hold one string many times, of which this would make copies."""
    return _pickle(value, may_repeat=False)[0]


def digest(value: Any) -> int | None:
    """Hash the items alone, or return None if it is not flat."""
    return _digests.get(_core.dict_version(value) or 0) or _pickle(value, may_repeat=True)[1]
