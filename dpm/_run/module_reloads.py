"""Reloading a module in the processes that have it, once the caller has reloaded it."""

import importlib
import sys
import time
from typing import NamedTuple

_STARTED_NS = time.time_ns()
_known: dict[str, int] = {}  # the number of each module's version that this process has


class Version(NamedTuple):
    number: int  # another one after each reload
    modified_ns: int  # of the file that was loaded


def is_outdated(name: str, version: Version) -> bool:
    if name not in sys.modules:
        return False
    return version.number != _known[name] if name in _known else version.modified_ns > _STARTED_NS


def bring_up_to(name: str, version: Version) -> bool:
    """Return whether the module was outdated."""
    must_reload = is_outdated(name, version)
    _known[name] = version.number
    if must_reload:
        importlib.invalidate_caches()
        try:
            importlib.reload(sys.modules[name])
        except Exception:
            del sys.modules[name]  # so that whatever needs it imports it, and shows the error
    return must_reload
