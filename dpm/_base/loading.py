"""What is decided from the environment alone, before the MPI library is loaded."""

import contextlib
import io
import os
import signal
import sys
from collections.abc import Iterator

_DEBUG_SIGNAL = "UCX_DEBUG_SIGNO"
_HOOKS = "UCX_MEM_MMAP_HOOK_MODE"
_PINNING_DEVICES = "/dev/infiniband", "/dev/nvidiactl", "/dev/kfd", "/dev/knem", "/dev/xpmem"


def open_sealed_environment() -> None:
    """A spawned process gets what the launcher was to pass on, and no starter has opened it."""
    if "DPM_SEALED_0" not in os.environ:
        return
    from dpm._base import sealing

    with contextlib.suppress(sealing.SealError):  # its greeting fails alike, when it can say so
        for name, value in sealing.take_variables(os.environ).items():
            os.environ.setdefault(name, value)


def is_singleton() -> bool:
    """Whether this process was started without a launcher."""
    return "PMIX_RANK" not in os.environ and "PMI_RANK" not in os.environ


def is_under_hydra() -> bool:
    """Whether MPICH's or Intel's launcher started this process."""
    return "HYDI_CONTROL_FD" in os.environ or "HYDRA_BSTRAP_PGID" in os.environ


def suit_hydra() -> None:
    if not is_under_hydra():
        return
    # Hydra gives a rank a pipe, where Python would hold output back, and lose it at an abort.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    # A spawned process inherits the mask with which `dpm run` shields the launcher.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})


def _needs_ucx_hooks() -> bool:
    if os.environ.get("DPM_MPI_DEFAULTS", "").lower() in ("off", "0"):
        return True
    if any(name.startswith("UCX_") for name in os.environ):
        return True
    return os.environ.get("OMPI_MCA_pml") != "ob1" and any(map(os.path.exists, _PINNING_DEVICES))


def ucx_settings() -> dict[str, str]:
    """Where libmpi is linked to UCX, that spins for 0.4 s as it loads, to hook mmap.

    The hooks serve only those of UCX's transports that pin memory for a device. UCX would also
    take SIGHUP for its debugging, so that a script would outlive its terminal.
    """
    added = {} if _needs_ucx_hooks() else {_HOOKS: "none"}
    return added | ({} if _DEBUG_SIGNAL in os.environ else {_DEBUG_SIGNAL: "0"})


@contextlib.contextmanager
def without_ucx_hooks() -> Iterator[None]:
    added = ucx_settings()
    os.environ |= added
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]
