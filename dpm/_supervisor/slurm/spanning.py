"""The settings with which mpiexec ignores any allocation, and reaches hosts through agent.py."""

import json
import sys
from collections.abc import Mapping

from dpm import _core
from dpm._base import host_lists, mpi_library
from dpm._base.errors import SpawnError
from dpm._supervisor.slurm import agent, gpus

# A daemon that detached itself would end its step, and Slurm would kill it.
OPEN_MPI_FLAGS = ["--leave-session-attached"]


def _step_flags(host: str, job: str) -> list[str]:
    node = host_lists.node_of(host)
    return [f"--jobid={job}", f"--nodelist={node}", *gpus.step_flags(job, node)]


def settings(jobs: Mapping[str, str]) -> dict[str, str]:
    for path in sys.executable, agent.__file__:
        if " " in path or ":" in path:
            raise SpawnError(
                f"mpiexec cannot reach other Slurm jobs, because {path!r} has a space or a colon. "
                "Install Python and dpm at a path without those"
            )
    table = {agent.STEPS: json.dumps({host: _step_flags(host, job) for host, job in jobs.items()})}
    major = _core.library()[2]
    if mpi_library.is_for_intel_mpi():
        return table | {
            "I_MPI_HYDRA_RMK": "user",
            "I_MPI_HYDRA_BOOTSTRAP": "rsh",
            "I_MPI_HYDRA_BOOTSTRAP_EXEC": sys.executable,
            "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS": agent.__file__,
            "I_MPI_HYDRA_BRANCH_COUNT": "0",
        }
    if not major:
        return table | {
            "HYDRA_RMK": "user",
            "HYDRA_LAUNCHER": "rsh",
            "HYDRA_LAUNCHER_EXEC": sys.executable,
            "HYDRA_LAUNCHER_EXTRA_ARGS": agent.__file__,
        }
    prefix, shell = ("PRTE", "ssh") if major >= 5 else ("OMPI", "rsh")
    chosen = {
        "ras": "^slurm",
        "plm": shell,
        f"plm_{shell}_agent": f"{sys.executable} -I -S {agent.__file__}",
        f"plm_{shell}_no_tree_spawn": "1",
        f"plm_{shell}_num_concurrent": str(len(jobs)),  # an agent stays as long as its step
        f"plm_{shell}_assume_same_shell": "0",  # so it asks the agent, and not passwd
    }
    return table | {f"{prefix}_MCA_{name}": value for name, value in chosen.items()}
