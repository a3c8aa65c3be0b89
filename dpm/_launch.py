"""Starting a job: the launcher of the loaded MPI, its command line and its environment."""

from __future__ import annotations

import itertools
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from . import _core, _environment, _hosts, _keeper, _mpi, _starter
from ._errors import SpawnError

# The interpreter and the loader read these before a new process can be told anything.
_EARLY_VARIABLES = ("PYTHON", "LD_LIBRARY_PATH", "LD_PRELOAD", "LANG", "LC_")
_RUN_VARIABLE = "DPM_RUN_OPTIONS"
_PROCESSES_PER_CORE, _LEAST_LIMIT = 4, 16


class RunOptions(NamedTuple):
    """What ``dpm run`` tells the script's ``dpm.run``."""

    name: str | None = None
    script_name: str | None = None  # for a job that has no other
    reserve: int | None = None
    supervisor: tuple[Any, int] | None = None  # its address, and the number of the launch
    word: str | None = None  # the file in which to say where a next launch should go
    resume: tuple[str, int] | None = None  # a checkpoint, and the size for the run that has it
    tolerates_faults: bool = False  # whether MPI was launched to outlive a death

    def as_environment(self) -> dict[str, str]:
        return {_RUN_VARIABLE: json.dumps(self)}


# Taken out, so that a job which the script launches is not mistaken for this one.
RUN_OPTIONS = RunOptions(*json.loads(os.environ.pop(_RUN_VARIABLE, "[]")))


def count_cores() -> int:
    return len(os.sched_getaffinity(os.getppid()) | os.sched_getaffinity(0))


def check_size(size: int, hosts: _hosts.Hosts, present: int = 0, cores_each: int = 0) -> None:
    """Refuse what is most likely a typo. A job may always use its slots, and those ``present``."""
    cores = (cores_each or count_cores()) * max(len(hosts), 1)
    present = max(present, sum(hosts.values()))
    text = os.environ.get("DPM_MAX_SIZE")
    if text is not None and not (text.isdecimal() and int(text) > 0):
        raise ValueError(f"DPM_MAX_SIZE must be a positive integer, not {text!r}")
    limit = max(int(text) if text else max(_PROCESSES_PER_CORE * cores, _LEAST_LIMIT), present)
    if size > limit:
        raise ValueError(
            f"{size} processes are above the limit of {limit} for {cores} cores. If you mean it, "
            f"raise the limit by setting DPM_MAX_SIZE={size} in the environment"
        )


def python_command(module: str) -> list[str]:
    """Run ``main()`` of one of dpm's modules in an interpreter like this one."""
    early = [f"{k}={v}" for k, v in os.environ.items() if k.startswith(_EARLY_VARIABLES)]
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    # This very dpm, but all else in the usual order, and nothing from the working directory.
    start = (
        "import sys; sys.path[:] = [sys.argv.pop(1), *filter(None, sys.path)]; import dpm; "
        f"sys.path.append(sys.path.pop(0)); from {module} import main; main()"
    )
    home = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    return ["/usr/bin/env", *early, sys.executable, *flags, "-c", start, home]


def main() -> None:
    print(_core.library()[0])


def find_launcher() -> str:
    """Return the mpiexec beside the MPI library that the job's processes will load."""
    if chosen := os.environ.get("DPM_MPIEXEC"):
        if found := shutil.which(chosen):
            return found
        raise SpawnError(f"DPM_MPIEXEC is {chosen!r}, which is not a program")
    library = _core.library()[0]
    if not _mpi.is_builds_library():  # this process had loaded another MPI before dpm's
        library = subprocess.check_output(python_command(__name__), text=True).strip()
    own = "mpiexec.openmpi" if _mpi.is_for_open_mpi() else "mpiexec.hydra"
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
    names = environment.get(_mpi.SETTINGS_LIST, "") + "".join(f"{name}," for name in settings)
    return {**environment, **settings, _mpi.SETTINGS_LIST: names}


def launch_environment(hosts: _hosts.Hosts) -> dict[str, str]:
    """Return the environment for a new job's launcher."""
    environment = _environment.for_new_job()
    # Without a list, a launcher spreads the job over all the nodes of an allocation.
    lists_hosts = bool(_hosts.far(hosts)) or _core.allocation_spans_hosts()
    settings = _core.launcher_settings(not lists_hosts)
    if lists_hosts:
        settings["DPM_HOSTS"] = _hosts.spell(hosts)
    # Launchers start job steps, which would wait for one another's CPUs.
    if "SLURM_JOB_NUM_NODES" in environment and "SLURM_OVERLAP" not in environment:
        settings["SLURM_OVERLAP"] = "1"
    if "SLURM_JOB_NUM_NODES" in environment and lists_hosts:
        settings |= _shielded_daemons()
    return with_settings(environment, settings)


def _shielded_daemons() -> dict[str, str]:
    """Have Open MPI start its daemons through the starter. It splits that command at spaces."""
    agent = [sys.executable, "-S", _starter.__file__, "daemon"]
    if not _core.may_wrap_daemons() or any(" " in word for word in agent):
        return {}
    if _core.library()[2] < 5:
        return {"OMPI_MCA_orte_launch_agent": " ".join([*agent, "orted"])}
    return {"PRTE_MCA_prte_launch_agent": " ".join([*agent, "prted"])}


def as_typed(program: list[str]) -> list[str]:
    """Wrap a program so that no launcher reads or changes its arguments."""
    return [sys.executable, "-S", _starter.__file__, "rank", *(f"_{word}" for word in program)]


def launch_command(
    count: int, program: list[str], environment: Mapping[str, str], more: Sequence[str] = ()
) -> list[str]:
    hosts = environment.get("DPM_HOSTS")
    if _mpi.is_for_open_mpi():
        # An elastic job outgrows the slots that it starts with.
        flags = ["--oversubscribe", *more]
        flags += itertools.chain(*_core.placement_options(bool(hosts)).items())
        flags += ["--allow-run-as-root"] * (os.geteuid() == 0)
        if hosts:
            flags += ["--host", hosts]
            # Only the names of the variables: their values stay off the command line.
            flags += [word for name in _environment.to_export(environment) for word in ("-x", name)]
    else:  # Hydra neither counts slots nor binds, and exports all
        flags = [*more, *(["-hosts", hosts] if hosts else [])]
    return [find_launcher(), *flags, "-n", str(count), *program]


def kept(command: list[str]) -> list[str]:
    """Wrap a launch so that it ends, to its last process, at SIGTERM or when this process does."""
    return [sys.executable, "-I", _keeper.__file__, str(os.getpid()), *command]
