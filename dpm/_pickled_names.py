"""The names under which dpm's classes and functions stand in pickles, and so in checkpoints.

Those names never change, wherever the code lives. A public object is pickled as ``dpm.NAME``. Any
other that a user can keep sets its ``__module__`` to a module of this table, which also has the
modules that dpm 0.1 wrote for public objects. The names work with any unpickler, the user's too.
"""

import functools
import importlib
import sys
from types import ModuleType

# For each module that a pickle may name: its names, and where each is now.
_HOMES = {
    "dpm._array": {"Array": "dpm._data.kinds.array.handle"},
    "dpm._clock": {"Clock": "dpm", "Offset": "dpm._protocols.clock"},
    "dpm._cluster.cluster": {"Cluster": "dpm"},
    "dpm._current": {"current_world": "dpm"},
    "dpm._errors": dict.fromkeys(["Abandoned", "UnequalLoops", "Unwinding"], "dpm._base.errors"),
    "dpm._exchange": {"exchange": "dpm"},
    "dpm._exchanger": {"Exchanger": "dpm", "Side": "dpm._protocols.exchanger"},
    "dpm._handshake": {"handshake": "dpm"},
    "dpm._history": {"Change": "dpm._data.history", "History": "dpm._data.history"},
    "dpm._job": {"Job": "dpm", "Member": "dpm._world.job"},
    "dpm._payloads": {"_cache": "dpm._base.payloads"}
    | dict.fromkeys(
        ["_fill_array", "_new_array", "_new_storage", "_set_gradient", "_typed_storage"],
        "dpm._base.array_pickles",
    ),
    "dpm._rollup": {"rollup": "dpm"},
    "dpm._rows": {"Rows": "dpm._data.kinds.rows.handle"},
    "dpm._run": {"run": "dpm"},
    "dpm._values": {"State": "dpm._data.kinds.state", "Tally": "dpm._data.kinds.tally"},
    "dpm._world": {"World": "dpm"},
}
_PACKAGES = "dpm._run", "dpm._world"  # these are real; the rest exist only for pickles


def _find(module: str, name: str) -> object:
    if name not in _HOMES[module]:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[module][name]), name)


def install() -> None:
    """Make the names resolve. Each one's real module is imported only when a pickle asks."""
    for name in _HOMES:
        module = importlib.import_module(name) if name in _PACKAGES else ModuleType(name)
        vars(sys.modules.setdefault(name, module))["__getattr__"] = functools.partial(_find, name)
