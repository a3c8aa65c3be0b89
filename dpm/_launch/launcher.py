"""Starting a job: the launcher of the loaded MPI, its command line and its environment."""

from __future__ import annotations

import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from dpm import _core
from dpm._base import host_lists, mpi_library
from dpm._base.entry_points import python_command
from dpm._base.environment import for_new_job, share_threads, threads_for, to_export
from dpm._base.errors import SpawnError
from dpm._launch import reaper, starter
from dpm._launch.slurm import spanning, srun


class Route(NamedTuple):
    """How a launch reaches its hosts."""

    launcher: str = "mpiexec"  # or "srun"
    flags: Sequence[str] = ()  # the user's
    slurm_jobs: Mapping[str, str] = {}  # as HostSource.slurm_jobs


DIRECT = Route()
_SHARED_MEMORY = "/dev/shm"


def main() -> None:
    print(_core.library()[0])


def find_launcher() -> str:
    """Return the mpiexec beside the MPI library that the job's processes will load."""
    if chosen := os.environ.get("DPM_MPIEXEC"):
        if found := shutil.which(chosen):
            return found
        raise SpawnError(f"DPM_MPIEXEC is {chosen!r}, which is not a program")
    library = _core.library()[0]
    if not mpi_library.is_builds_library():  # this process had loaded another MPI before dpm's
        library = subprocess.check_output(python_command(__name__), text=True).strip()
    own = "mpiexec.openmpi" if mpi_library.is_for_open_mpi() else "mpiexec.hydra"
    for folder in Path(library).resolve().parents[1:3]:  # lib, or lib/x86_64-linux-gnu
        for name in (own, "mpiexec"):  # Debian's plain one may be another MPI's
            if os.access(folder / "bin" / name, os.X_OK):
                return str(folder / "bin" / name)
    raise SpawnError(
        f"there is no mpiexec beside {library}. Install it (apt install openmpi-bin), or set "
        "DPM_MPIEXEC to the launcher of that MPI"
    )


def with_settings(environment: Mapping[str, str], settings: Mapping[str, str]) -> dict[str, str]:
    """Add variables for the job's MPI alone. Its processes hide those from programs they start."""
    names = environment.get(mpi_library.SETTINGS_LIST, "") + "".join(
        f"{name}," for name in settings
    )
    return {**environment, **settings, mpi_library.SETTINGS_LIST: names}


def with_own_segments(environment: dict[str, str]) -> tuple[dict[str, str], str | None]:
    """Give Open MPI's shared memory on this host a folder, which the caller removes.

    Otherwise each process that is killed would leave a file in memory.
    """
    names = "btl_vader_backing_directory", "btl_sm_backing_directory"
    is_free = mpi_library.is_for_open_mpi() and not any(map(_core.site_setting, names))
    if not (is_free and os.access(_SHARED_MEMORY, os.W_OK)):
        return environment, None
    folder, name = (
        tempfile.mkdtemp(prefix="dpm-", dir=_SHARED_MEMORY),
        names[_core.library()[2] > 4],
    )
    return with_settings(environment, {f"OMPI_MCA_{name}": folder}), folder


def launch_environment(
    hosts: host_lists.Hosts,
    route: Route = DIRECT,
    base: Mapping[str, str] | None = None,
    size: int = 0,
) -> dict[str, str]:
    """Return the environment for a new job's launcher, from ``base`` or else this process's.

    With a ``size``, that many processes share the cores among their threads.
    """
    environment = dict(base or for_new_job())
    environment |= threads_for(environment, share_threads(hosts, size)) if size else {}
    # Without a list, a launcher spreads the job over all the nodes of an allocation.
    lists_hosts = bool(host_lists.far(hosts)) or _core.allocation_spans_hosts()
    by_srun = route.launcher == "srun"
    # What dpm chooses for Open MPI's launcher need not suit Slurm's.
    settings = {} if by_srun else _core.launcher_settings(not lists_hosts)
    if lists_hosts:
        settings["DPM_HOSTS"] = host_lists.spell(hosts)
    if by_srun:
        kept = {name: environment[name] for name in environment.keys() - srun.LAYOUT_VARIABLES}
        return with_settings(kept, settings)
    is_in_slurm = "SLURM_JOB_NUM_NODES" in environment or bool(route.slurm_jobs)
    # Launchers start job steps, which would wait for one another's CPUs.
    if is_in_slurm and "SLURM_OVERLAP" not in environment:
        settings["SLURM_OVERLAP"] = "1"
    if is_in_slurm and lists_hosts:
        settings |= _shielded_daemons()
    if route.slurm_jobs:
        settings |= spanning.settings(route.slurm_jobs)
    return with_settings(environment, settings)


def _shielded_daemons() -> dict[str, str]:
    """Have Open MPI start its daemons through the starter. It splits that command at spaces."""
    agent = [sys.executable, "-S", starter.__file__, "daemon"]
    if not _core.may_wrap_daemons() or any(" " in word for word in agent):
        return {}
    if _core.library()[2] < 5:
        return {"OMPI_MCA_orte_launch_agent": " ".join([*agent, "orted"])}
    return {"PRTE_MCA_prte_launch_agent": " ".join([*agent, "prted"])}


def as_typed(program: list[str]) -> list[str]:
    """Wrap a program so that no launcher reads or changes its arguments."""
    return [sys.executable, "-S", starter.__file__, "rank", *(f"_{word}" for word in program)]


def launch_command(
    count: int,
    program: list[str],
    environment: Mapping[str, str],
    more: Sequence[str] = (),
    route: Route = DIRECT,
    layout: host_lists.Hosts | None = None,
) -> list[str]:
    """The processes fill the hosts in order: each to its slots, or to its number in ``layout``."""
    hosts = host_lists.spell(layout) if layout else environment.get("DPM_HOSTS")
    if route.launcher == "srun":  # to which `more`, being for mpiexec, would mean nothing
        places = host_lists.parse(hosts or ())
        return srun.command(count, places, program, route.flags, route.slurm_jobs)
    more = [*more, *route.flags]
    if mpi_library.is_for_open_mpi():
        # An elastic job outgrows the slots that it starts with.
        flags = ["--oversubscribe", *more]
        flags += itertools.chain(*_core.placement_options(bool(hosts)).items())
        flags += ["--allow-run-as-root"] * (os.geteuid() == 0)
        if hosts:
            flags += ["--host", hosts]
            # Only the names of the variables: their values stay off the command line.
            flags += [word for name in to_export(environment) for word in ("-x", name)]
    else:  # Hydra neither counts slots nor binds, and exports all
        flags = [*more, *(["-hosts", hosts] if hosts else [])]
    return [find_launcher(), *flags, "-n", str(count), *program]


def listen_on_first_host(environment: dict[str, str], hosts: host_lists.Hosts) -> None:
    """The owner will listen, and it is on the first host."""
    first, listen = next(iter(hosts), None), environment.get("DPM_LISTEN", "")
    if first in host_lists.far(hosts) and listen.partition(":")[0] not in ("", "0.0.0.0"):
        environment["DPM_LISTEN"] = first + "".join(listen.partition(":")[1:])


def kept(command: list[str], orders: tuple[int, float, bool] | None = None) -> list[str]:
    """Wrap a launch so that it ends, to its last process, at SIGTERM or when this process does.

    ``orders`` has the fields of ``reaper.Orders``, for a reaper that heeds only those.
    """
    return [sys.executable, reaper.__file__, json.dumps([os.getpid(), orders]), *command]
