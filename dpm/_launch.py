"""Starting a job: the launcher of the loaded MPI, its command line and its environment."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from . import _core, _keeper, _loading, _mpi, _settings
from ._errors import SpawnError

# The interpreter and the loader read these before a new process can be told anything.
_EARLY_VARIABLES = ("PYTHON", "LD_LIBRARY_PATH", "LD_PRELOAD", "LANG", "LC_")
# What a launcher has told this process of its own job, and what among that may be the user's.
_LAUNCHERS_VARIABLES = ("OMPI_", "OPAL_USER_", "ORTE_", "PMI_", "PMIX_", "PRTE_", "HYDRA_")
_SETTINGS = ("OMPI_MCA_", "OMPI_ALLOW_", "PMIX_MCA_", "PRTE_MCA_", "PRTE_ALLOW_")
_JOBS_SETTINGS = ("ess", "orte_", "pmix", "initial_wdir", "num_procs", "shmem_RUNTIME", "cpu_type")
_RUN_VARIABLE = "DPM_RUN_OPTIONS"
_REPORT_SECONDS = 3.0  # beyond the grace, for stuck ranks to say where they are
_PROCESSES_PER_CORE, _LEAST_LIMIT = 4, 16


class RunOptions(NamedTuple):
    """What ``dpm run`` tells the script's ``dpm.run``."""

    name: str | None = None
    script_name: str | None = None  # for a job that has no other
    reserve: int | None = None
    supervisor: tuple[Any, int] | None = None  # its address, and the number of the launch

    def as_environment(self) -> dict[str, str]:
        return {_RUN_VARIABLE: json.dumps(self)}


# Taken out, so that a job which the script launches is not mistaken for this one.
RUN_OPTIONS = RunOptions(*json.loads(os.environ.pop(_RUN_VARIABLE, "[]")))


def count_cores() -> int:
    return len(os.sched_getaffinity(os.getppid()) | os.sched_getaffinity(0))


def check_size(size: int, cores: int, present: int = 0) -> None:
    """Refuse what is most likely a typo. A job may always use the processes ``present``."""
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
    for folder in Path(library).resolve().parents[1:3]:  # lib, or lib/x86_64-linux-gnu
        for name in ("mpiexec.openmpi", "mpiexec"):  # Debian's plain one may be another MPI's
            if os.access(folder / "bin" / name, os.X_OK):
                return str(folder / "bin" / name)
    raise SpawnError(
        f"there is no mpiexec beside {library}. Install it (apt install openmpi-bin), or set "
        "DPM_MPIEXEC to the launcher of that MPI"
    )


def launch_command(
    count: int, program: list[str], hosts: list[str] | None = None, more: Sequence[str] = ()
) -> list[str]:
    # An elastic job outgrows the slots and the cores that it starts with.
    flags = ["--oversubscribe", "--bind-to", "none", *more]
    flags += ["--allow-run-as-root"] * (os.geteuid() == 0)
    flags += ["--host", ",".join(hosts)] if hosts else []
    return [find_launcher(), *flags, "-n", str(count), *program]


def launch_environment(is_local: bool = True) -> dict[str, str]:
    """Return this process's environment, less its part in any MPI job."""
    environment = dict(os.environ)
    if not _loading.is_singleton():
        environment = {
            name: value
            for name, value in environment.items()
            if not name.startswith(_LAUNCHERS_VARIABLES)
            or (
                name.startswith(_SETTINGS)
                and not name.removeprefix("OMPI_MCA_").startswith(_JOBS_SETTINGS)
            )
        }
    if is_local and "OMPI_MCA_oob_tcp_if_exclude" not in environment:
        environment.setdefault("OMPI_MCA_oob_tcp_if_include", "lo")
    if _core.library()[2] >= 5:
        environment.setdefault("PMIX_MCA_gds", "hash")  # see csrc/core/defaults.c
    return environment


def run_in_foreground(
    count: int,
    program: list[str],
    options: RunOptions,
    flags: Sequence[str] = (),
    settings: Mapping[str, str] | None = None,
    is_over: Callable[[], bool] = lambda: False,
) -> _keeper.Ending:
    """Launch a program on this process's streams, with this process as its keeper."""
    environment = launch_environment() | options.as_environment() | dict(settings or {})
    command = launch_command(count, program, more=flags)
    return _keeper.keep(command, environment, _settings.grace_seconds() + _REPORT_SECONDS, is_over)
