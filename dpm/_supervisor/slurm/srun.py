"""Launching by srun in place of mpiexec."""

import os
import shutil
import socket
from collections.abc import Mapping, Sequence

from dpm._base import host_lists, mpi_library
from dpm._base.errors import SpawnError
from dpm._base.host_lists import Hosts

# srun would take these from the allocation, for which they were meant.
LAYOUT_VARIABLES = {
    *["SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NTASKS_PER_NODE", "SLURM_DISTRIBUTION"],
    *["SLURM_NNODES", "SLURM_JOB_NUM_NODES"],
}


def find() -> str:
    if found := shutil.which("srun"):
        return found
    raise SpawnError("cannot launch by srun: there is none on PATH")


def _job_of(hosts: Hosts, jobs: Mapping[str, str]) -> str:
    own = os.environ.get("SLURM_JOB_ID", "")
    holding = {jobs.get(name, own) for name in hosts}
    if "" in holding:
        raise SpawnError(
            "launching by srun needs an allocation: run this under sbatch or salloc, "
            "or leave out --launcher srun"
        )
    if len(holding) > 1:
        raise SpawnError(
            f"srun cannot span several Slurm jobs, and {', '.join(hosts)} are in {len(holding)}. "
            "Leave out --launcher srun, so that mpiexec is used"
        )
    return holding.pop()


def _place(count: int, hosts: Hosts) -> list[str]:
    """Name the host of each task. Those beyond all slots are shared out in proportion."""
    placed, left = {}, count
    for name, slots in hosts.items():
        placed[name] = min(slots, left)
        left -= placed[name]
    for _ in range(left):
        placed[min(hosts, key=lambda name: placed[name] / hosts[name])] += 1
    return [host_lists.node_of(name) for name, tasks in placed.items() for _ in range(tasks)]


def command(
    count: int, hosts: Hosts, program: Sequence[str], flags: Sequence[str], jobs: Mapping[str, str]
) -> list[str]:
    """Of two flags srun takes the later, so the user's come last."""
    hosts = hosts or host_lists.parse(socket.gethostname())
    tasks = _place(count, hosts)
    return [
        find(),
        f"--jobid={_job_of(hosts, jobs)}",
        f"--mpi={'pmix' if mpi_library.is_for_open_mpi() else 'pmi2'}",
        *[f"--ntasks={count}", "--distribution=arbitrary", f"--nodelist={','.join(tasks)}"],
        # A launch shares its nodes with the one that it takes over from.
        *["--overlap", "--overcommit", "--whole", "--cpu-bind=none"],
        # As under mpiexec: a failure ends all, an early exit does not, and Ctrl-C goes through.
        *["--kill-on-bad-exit=1", "--wait=0", "--disable-status", "--input=0", "--export=ALL"],
        *flags,
        *program,
    ]
