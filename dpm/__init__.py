"""Grow and shrink a running MPI job, and keep its data.

Importing dpm does not initialise MPI. dpm adds its settings when MPI starts, so import dpm
before ``mpi4py.MPI``.
"""

import importlib
from typing import TYPE_CHECKING

from . import _loading

try:
    with _loading.without_ucx_hooks():
        from . import _core  # noqa: F401 (loaded here, for the hooks and the messages)
except ImportError as error:
    if (error.path or "").endswith(".so"):  # the file is there, and the loader refused it
        raise ImportError(
            f"dpm's extension did not load: {error}. If the MPI that it was built for is gone, "
            "install that again, or rebuild dpm with "
            "`pip install --force-reinstall --no-deps --no-cache-dir`"
        ) from error
    raise ImportError(
        f"dpm's extension did not load from {__path__[0]}. If that is a checkout, it hides the "
        "installed package: start Python in another directory, or use `pip install -e .`"
    ) from error

from . import _early_warning, _imports, _mpi
from ._errors import Error, MemberError, MemberLost, SpawnError, Timeout, UsageError

_mpi.prepare_settings()
_mpi.offer_library()
_loading.suit_hydra()
_early_warning.start_noting()
_imports.start_watching()

# These load on first use: a newcomer imports dpm before it has the owner's
# environment, which NumPy reads as it loads.
_HOMES = {
    "Clock": "_clock",
    "Cluster": "_cluster.cluster",
    "Exchanger": "_exchanger",
    "exchange": "_exchange",
    "handshake": "_handshake",
    "rollup": "_rollup",
    "Job": "_job",
    "World": "_world",
    "current_world": "_current",
    "run": "_run",
}

if TYPE_CHECKING:
    from . import testing
    from ._clock import Clock
    from ._cluster.cluster import Cluster
    from ._current import current_world
    from ._exchange import exchange
    from ._exchanger import Exchanger
    from ._handshake import handshake
    from ._job import Job
    from ._rollup import rollup
    from ._run import run
    from ._world import World
else:

    def __getattr__(name: str) -> object:
        if name == "testing":
            return importlib.import_module(".testing", __name__)
        if name not in _HOMES:
            raise AttributeError(f"module 'dpm' has no attribute {name!r}")
        value = globals()[name] = getattr(
            importlib.import_module(f".{_HOMES[name]}", __name__), name
        )
        return value

    def __dir__() -> list[str]:
        return __all__


def load_ipython_extension(shell: object) -> None:
    """Add the ``%%dpm`` magic. IPython calls this for ``%load_ext dpm``."""
    from ._cluster.magics import register

    register(shell)


__all__ = [
    "Clock",
    "Cluster",
    "Error",
    "Exchanger",
    "Job",
    "MemberError",
    "MemberLost",
    "SpawnError",
    "Timeout",
    "UsageError",
    "World",
    "current_world",
    "exchange",
    "handshake",
    "rollup",
    "run",
    "testing",
]
