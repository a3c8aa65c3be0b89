"""What is decided from the environment alone, before the MPI library is loaded."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator

_HOOKS = "UCX_MEM_MMAP_HOOK_MODE"


def is_singleton() -> bool:
    """Whether this process was started without a launcher."""
    return "PMIX_RANK" not in os.environ and "PMI_RANK" not in os.environ


def is_under_hydra() -> bool:
    """Whether MPICH's launcher started this process."""
    return "HYDI_CONTROL_FD" in os.environ


def flush_each_line() -> None:
    """Hydra gives a rank a pipe, where Python would hold output back, and lose it at an abort."""
    if is_under_hydra() and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)


def _will_use_ob1() -> bool:
    """A cautious forecast of the choice in csrc/core/defaults.c, which runs too late for this."""
    get = os.environ.get
    if get("OMPI_MCA_pml") or get("OMPI_PARENT_PORT"):
        return get("OMPI_MCA_pml") == "ob1"
    if get("DPM_HOSTS"):
        return False
    counts = ("SLURM_JOB_NUM_NODES", "PBS_NUM_NODES", "OMPI_NUM_APP_CTX")
    is_local = get("OMPI_COMM_WORLD_SIZE", "?") == get("OMPI_COMM_WORLD_LOCAL_SIZE")
    return all(get(name, "1") == "1" for name in counts) and (is_singleton() or is_local)


@contextlib.contextmanager
def without_ucx_hooks() -> Iterator[None]:
    """Where libmpi is linked to UCX, that spins for 0.4 s as it loads, to hook mmap.

    The hooks serve only UCX's own transports, which ob1 does not use.
    """
    skips = _will_use_ob1() and not any(name.startswith("UCX_") for name in os.environ)
    if skips:
        os.environ[_HOOKS] = "none"
    try:
        yield
    finally:
        if skips:
            del os.environ[_HOOKS]
