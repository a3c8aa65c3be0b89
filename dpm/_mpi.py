"""Access to mpi4py, put off until it is needed because importing it initialises MPI."""

from __future__ import annotations

import functools
import os
import sys
from typing import TYPE_CHECKING, Any

from . import _core
from ._errors import MemberLost

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_REINSTALL = "Rebuild dpm with MPICC=/path/to/that/mpicc pip install --force-reinstall --no-deps ."


def _first_part(version: str) -> str:
    return version.partition("\n")[0].partition(",")[0].strip("\0 ")


def is_builds_library() -> bool:
    """Whether this process has the MPI of the build. Open MPI 4 and 5 share one file name."""
    _, version, major = _core.library()
    return not major or version.startswith(f"Open MPI v{major}.")


def check_build() -> None:
    path, version, major = _core.library()
    if not is_builds_library():
        raise ImportError(
            f"dpm was built for Open MPI {major}, but this process has loaded "
            f"{_first_part(version)} from {path}. Put `import dpm` above any import of mpi4py, "
            f"so that both use dpm's MPI. Or, to use the other: {_REINSTALL}"
        )


@functools.cache
def load() -> Any:
    """Return ``mpi4py.MPI``, initialised, and using the same library as dpm."""
    check_build()
    path, version, _ = _core.library()
    # mpi4py's wheel would first load any libmpi in its environment, beside dpm's.
    was_set = "MPI4PY_LIBMPI" in os.environ
    os.environ.setdefault("MPI4PY_LIBMPI", path)
    try:
        from mpi4py import MPI
    finally:
        if not was_set:
            del os.environ["MPI4PY_LIBMPI"]

    if _first_part(version) != _first_part(MPI.Get_library_version()):
        raise ImportError(
            f"dpm uses {_first_part(version)} from {path}, but mpi4py uses "
            f"{_first_part(MPI.Get_library_version())}. {_REINSTALL}"
        )
    return MPI


def wrap(handle: int) -> Intracomm:
    comm: Intracomm = load().Intracomm.f2py(handle)
    return comm


def drop_strays(comm: Intracomm) -> str | None:
    """Drop and describe unreceived messages, which could reach the communicator's successor."""
    count, source, tag = _core.drop_strays(comm.py2f()) if comm else (0, 0, 0)
    if not count:
        return None
    return f"rank {comm.rank} never received a message from rank {source} with tag {tag}"


def abort_at_exit(status: int = 1) -> None:
    """Make this process's exit end the job, where MPI_Finalize would wait for ever."""
    from mpi4py.run import set_abort_status

    set_abort_status(status)


def tells_of_a_death(error: BaseException) -> bool:
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi and isinstance(error, mpi.Exception):
        kinds = mpi.ERR_PROC_FAILED, mpi.ERR_PROC_FAILED_PENDING, mpi.ERR_REVOKED
        return error.Get_error_class() in kinds
    return isinstance(error, MemberLost)


def has_threads() -> bool:
    return bool(load().Query_thread() == load().THREAD_MULTIPLE)


def abort(status: int) -> None:
    """End the whole job, from any thread."""
    if has_threads():
        load().COMM_WORLD.Abort(status)
    os._exit(status)


def large(handle: int) -> Intracomm:
    """Wrap a communicator so that its lower-case methods carry more than 2 GiB."""
    from mpi4py.util import pkl5

    return pkl5.Intracomm(wrap(handle))
