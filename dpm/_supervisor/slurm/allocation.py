"""The Slurm allocation that this process is in."""

import contextlib
import os
import re
import socket

from dpm._base import host_lists
from dpm._base.errors import Error
from dpm._base.host_lists import Hosts
from dpm._supervisor.slurm import commands, records


def learn_host_names(nodes: str) -> None:
    """A node's name need not be its host's."""
    if own := os.environ.get("SLURMD_NODENAME"):
        records.note_host_name(own, socket.gethostname())
    if nodes != own:
        with contextlib.suppress(commands.Silent):
            records.read_nodes(nodes)


def read() -> Hosts:
    """Return its hosts with their slots, or none outside one."""
    nodes, tasks = os.environ.get("SLURM_JOB_NODELIST"), os.environ.get("SLURM_TASKS_PER_NODE")
    if not (nodes and tasks):
        return {}
    counts = [  # as in 4(x2),1
        int(count)
        for count, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", tasks)
        for _ in range(int(times or 1))
    ]
    learn_host_names(nodes)
    try:
        names = [host_lists.hosts_of_nodes.get(it, it) for it in host_lists.expand(nodes)]
        return dict(zip(names, counts, strict=True))
    except ValueError as error:
        raise Error(
            f"cannot read Slurm's allocation of {tasks} tasks on {nodes} ({error}); name the hosts"
        ) from None
