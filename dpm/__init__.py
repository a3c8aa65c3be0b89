"""Grow and shrink a running MPI job, and keep its data.

Importing dpm does not initialise MPI. dpm adds its settings when MPI starts, so import dpm
before ``mpi4py.MPI``.
"""

import importlib
from typing import TYPE_CHECKING, cast

from dpm._base import load_failure
from dpm._base.errors import Error, MemberError, MemberLost, SpawnError, Timeout, UsageError

# A pickle shares strings by identity, and the importer's "dpm" may be another object than this one.
# With one for all public objects, every process pickles them to the same bytes.
__name__ = "dpm"


def _load_core() -> None:
    from dpm._base import loading

    try:
        loading.open_sealed_environment()
        with loading.without_ucx_hooks():
            importlib.import_module("dpm._core")
    except ImportError as error:
        raise load_failure.error_for(error, __path__[0]) from error
    from dpm._base import mpi_library, signals

    mpi_library.prepare_settings()
    mpi_library.offer_library()
    loading.suit_hydra()
    signals.keep_warnings()


def _follow_script() -> None:
    from dpm._base.run_options import RUN_OPTIONS
    from dpm._files import script
    from dpm._fingerprint import sources
    from dpm._shipping import modules

    modules.start_noting()
    sources.remember_script()
    script.start_listening()
    if RUN_OPTIONS.has_labels:
        importlib.import_module("dpm._base.rank_labels").turn_on()


# These load on first use: a newcomer imports dpm before it has the owner's
# environment, which NumPy reads as it loads.
_HOMES = {
    "Clock": "_protocols.clock",
    "Cluster": "_cluster.caller.cluster",
    "Deadline": "_policies.deadline",
    "Efficiency": "_policies.efficiency",
    "Executor": "_executor.caller.executor",
    "Exchanger": "_protocols.exchanger",
    "exchange": "_protocols.exchange",
    "handshake": "_protocols.handshake",
    "rollup": "_protocols.rollup",
    "Job": "_world.job",
    "World": "_world.world",
    "run": "_run.call",
}

if TYPE_CHECKING:
    from dpm import testing
    from dpm._cluster.caller.cluster import Cluster
    from dpm._executor.caller.executor import Executor
    from dpm._policies.deadline import Deadline
    from dpm._policies.efficiency import Efficiency
    from dpm._protocols.clock import Clock
    from dpm._protocols.exchange import exchange
    from dpm._protocols.exchanger import Exchanger
    from dpm._protocols.handshake import handshake
    from dpm._protocols.rollup import rollup
    from dpm._run.call import run
    from dpm._world.job import Job
    from dpm._world.world import World
else:

    def __getattr__(name: str) -> object:
        if name == "_core":
            _load_core()
            return globals()[name]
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


def current_world() -> "World":
    """Return the world of the ``dpm.run`` that this code was called from.

    In a task of an ``Executor``, it has only ``comm``, ``rank`` and ``size``.
    """
    from dpm._base import current

    if current.world is None:
        raise UsageError("there is no current world: this code is not inside dpm.run")
    return cast("World", current.world)


def load_ipython_extension(shell: object) -> None:
    """Add the ``%%dpm`` magic. IPython calls this for ``%load_ext dpm``."""
    from dpm._cluster.caller.magics import register

    register(shell)


__all__ = [
    "Clock",
    "Cluster",
    "Deadline",
    "Efficiency",
    "Error",
    "Exchanger",
    "Executor",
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

# The command runs none of the user's code, and loads the core at its first use.
if not load_failure.is_the_command():
    _load_core()
    _follow_script()
