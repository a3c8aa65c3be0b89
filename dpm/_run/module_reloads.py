"""Reloading a module in the processes that have it, once the caller has reloaded it."""

import sys
import time
from collections.abc import Mapping
from typing import NamedTuple

from dpm._run import module_sources

_STARTED_NS = time.time_ns()
_known: dict[str, int] = {}  # the number of each module's version that this process has
_adopted: dict[str, int] = {}  # likewise, of the version whose source it has


class Version(NamedTuple):
    number: int  # another one after each reload
    modified_ns: int  # of the file that was loaded
    file: str
    source: bytes | None


def adopt_sources(versions: Mapping[str, Version]) -> None:
    for name, version in versions.items():
        if version.source is not None and _adopted.get(name) != version.number:
            _adopted[name] = version.number
            module_sources.adopt({version.file: version.source})


def is_outdated(name: str, version: Version) -> bool:
    if name not in sys.modules:
        return False
    return version.number != _known[name] if name in _known else version.modified_ns > _STARTED_NS


def bring_up_to(name: str, version: Version) -> bool:
    """Return whether the module was outdated."""
    must_reload = is_outdated(name, version)
    _known[name] = version.number
    if must_reload:
        try:
            module_sources.reload(sys.modules[name])
        except Exception:
            del sys.modules[name]  # so that whatever needs it imports it, and shows the error
    return must_reload
