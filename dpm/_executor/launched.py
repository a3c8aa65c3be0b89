"""Using the processes of ``mpiexec -n N`` or ``srun`` as the workers.

Rank 0 is the caller. The others never come back from their first ``Executor()``: they serve each
of rank 0's executors in turn, and exit when it does.
"""

from __future__ import annotations

import collections
import os
import socket
import sys
from typing import TYPE_CHECKING, Any, NoReturn

from dpm import _core
from dpm._base import current, host_lists, loading, mpi_library, sealed_pickles, time_limits
from dpm._base.connections import Address
from dpm._base.errors import Timeout, UsageError
from dpm._base.host_lists import Hosts
from dpm._base.stderr import say
from dpm._executor.waiting import completes

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm, Request

_comm: Intracomm | None = None
_hosts: list[str] = []  # of the ranks after the first
_ledger: Any = None  # of the executor that they served last
_roll_call: Request | None = None  # which a rank that is still in a task has not answered
_pid = os.getpid()


def _count_processes() -> int:
    if current.world is not None:  # those of dpm.run, or of a worker, have other work
        return 1
    size = 1 if loading.is_singleton() else int(mpi_library.load().COMM_WORLD.size)
    has_mpiexec = "OMPI_COMM_WORLD_SIZE" in os.environ or loading.is_under_hydra()
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))
    if size == 1 < tasks and not (has_mpiexec or "SLURM_PTY_PORT" in os.environ):
        plugin = "pmix" if mpi_library.is_for_open_mpi() else "pmi2"
        raise UsageError(
            f"srun has started {tasks} copies of this script that MPI does not join, so each would "
            f"do all the work. Give srun --mpi={plugin}, or run the script with plain python"
        )
    return size


def _meet() -> Intracomm:
    comm, request = mpi_library.load().COMM_WORLD.Idup()
    text = (
        "under mpiexec or srun, every rank must call dpm.Executor(), and all but rank 0 stay in it"
    )
    if not completes(request, time_limits.grace_seconds()):
        if mpi_library.load().COMM_WORLD.rank:
            completes(request)  # rank 0 may have much to do first
            return comm  # type: ignore[no-any-return]
        say(f"waiting for the other ranks: {text}")
        if not completes(request, time_limits.spawn_seconds()):
            mpi_library.abort_at_exit()
            raise Timeout(f"the other ranks did not come: {text}")
    return comm  # type: ignore[no-any-return]


def _serve(comm: Intracomm) -> NoReturn:
    from dpm._executor.worker.group import Group  # which rank 0 need not load

    mpi = mpi_library.load()
    while completes(comm.Ibarrier()) and (call := comm.bcast(None)):
        address, ranks = sealed_pickles.unpack(call)
        index = (comm.rank - 1) // ranks
        own = comm.Split(index if index < (comm.size - 1) // ranks else mpi.UNDEFINED)
        if own:
            Group(mpi.Intracomm(own), address).serve(index + 1)
            own.Free()
    sys.exit(0)


def gather(ranks: int, has_own_hosts: bool) -> list[Hosts]:
    """Return where each worker will be, or nothing if the executor is to start its own."""
    global _comm, _hosts
    if current.world is not None or (_comm is None and _count_processes() == 1):
        return []
    if has_own_hosts:
        raise UsageError(
            "the launcher's processes are the workers, so hosts= and slurm= have no use. Leave "
            "them out, or run the script with plain python"
        )
    if _comm is None:
        comm = _meet()
        names = comm.gather(socket.gethostname())
        if names is None:
            _serve(comm)
        _comm, _hosts = comm, names[1:]
    if _ledger is not None:
        if not _ledger.is_closing:
            raise UsageError(
                "the launcher's processes serve another executor: shut that down first"
            )
        _ledger.wait()
    if len(_hosts) < ranks:
        raise UsageError(
            f"a worker needs {ranks} processes beside the caller, and the launcher has started "
            f"{len(_hosts)}. Launch at least {ranks + 1}"
        )
    starts = range(0, len(_hosts) - ranks + 1, ranks)
    return [dict(collections.Counter(_hosts[start : start + ranks])) for start in starts]


def _announce(call: bytes | None) -> bool:
    global _roll_call
    assert _comm is not None
    _roll_call = _roll_call or _comm.Ibarrier()
    if not completes(_roll_call, time_limits.grace_seconds()):
        return False
    _comm.bcast(call)
    return True


def call_up(address: Address, ranks: int, ledger: Any) -> None:
    global _ledger
    assert _comm is not None
    _ledger = ledger
    is_far = bool(host_lists.far(dict.fromkeys(_hosts, 1)))
    if not _announce(sealed_pickles.pack((address, ranks), is_far)):
        raise Timeout("some of the launcher's processes are still in a task of the last executor")
    _comm.Split(mpi_library.load().UNDEFINED)


def dismiss() -> None:
    if _comm is not None and _pid == os.getpid() and not _announce(None):
        say("ending the job, because some of its processes are still in a task")
        sys.stdout.flush()
        _core.abort()
