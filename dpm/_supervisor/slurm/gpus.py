"""Giving a launcher's daemon, and so its ranks, all the GPUs that the job has on its node.

The daemon is one task, and with ``--gpus-per-task`` Slurm would give it one task's share.
"""

import contextlib
import functools
import re
from collections.abc import Mapping

from dpm._base import host_lists
from dpm._supervisor.slurm import commands

# With these, Slurm 26.05 tells a launcher's step of no GPU at all.
TASK_VARIABLES = "SLURM_GPU_BIND", "SLURM_TRES_BIND", "SLURM_GPUS_PER_TASK", "SLURM_TRES_PER_TASK"


@functools.cache
def _knows_launchers() -> bool:
    """Slurm has had a kind of step for them since version 23.11."""
    with contextlib.suppress(commands.Refused, commands.Silent):
        return "--external-launcher" in commands.run(["srun", "--help"])
    return False


def need_own_steps(environment: Mapping[str, str]) -> bool:
    """Whether the steps that mpiexec would start by itself get too few."""
    return "SLURM_GPUS_PER_TASK" in environment and not _knows_launchers()


@functools.cache
def _count_on_nodes(job: str) -> dict[str, str]:
    """Return none unless the job has its GPUs by the task."""
    text = commands.run(["scontrol", "--details", "show", "job", job])
    record = text.partition(f"JobId={job} ")[2].partition("\n\n")[0]  # an array's id lists all
    lines = re.findall(r"^ +Nodes=(\S+) .*GRES=.*?gpu(?::[^:(]+)?:(\d+)", record, re.MULTILINE)
    is_by_task = re.search(r"TresPerTask=\S*gpu", record)
    return {
        node: count for nodes, count in lines if is_by_task for node in host_lists.expand(nodes)
    }


def step_flags(job: str, node: str) -> list[str]:
    if _knows_launchers():
        return ["--external-launcher"]
    with contextlib.suppress(commands.Refused, commands.Silent):  # and then so is srun
        if count := _count_on_nodes(job).get(node):
            return [f"--gres=gpu:{count}"]
    return []
