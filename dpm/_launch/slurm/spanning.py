"""The settings with which mpiexec ignores any allocation, and reaches hosts through agent.py."""

import sys
from collections.abc import Mapping

from dpm import _core
from dpm._base.errors import SpawnError
from dpm._launch.slurm import agent


def settings(jobs: Mapping[str, str]) -> dict[str, str]:
    for path in sys.executable, agent.__file__:
        if " " in path or ":" in path:
            raise SpawnError(
                f"mpiexec cannot reach other Slurm jobs, because {path!r} has a space or a colon. "
                "Install Python and dpm at a path without those"
            )
    table = {agent.JOBS: ",".join(f"{host}={job}" for host, job in jobs.items())}
    major = _core.library()[2]
    if not major:
        return table | {
            "HYDRA_RMK": "user",
            "HYDRA_LAUNCHER": "rsh",
            "HYDRA_LAUNCHER_EXEC": sys.executable,
            "HYDRA_LAUNCHER_EXTRA_ARGS": agent.__file__,
        }
    prefix, runtime, shell = ("PRTE", "prte", "ssh") if major >= 5 else ("OMPI", "orte", "rsh")
    chosen = {
        "ras": "^slurm",
        "plm": shell,
        f"plm_{shell}_agent": f"{sys.executable} -I -S {agent.__file__}",
        f"plm_{shell}_no_tree_spawn": "1",
        # A daemon that detached itself would end its step, and Slurm would kill it.
        f"{runtime}_leave_session_attached": "1",
    }
    return table | {f"{prefix}_MCA_{name}": value for name, value in chosen.items()}
