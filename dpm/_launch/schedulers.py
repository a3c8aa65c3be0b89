"""The hosts that Slurm, PBS, LSF or Grid Engine has allocated to this job."""

import contextlib
import os
import re
import socket
from collections.abc import Callable
from pathlib import Path

from dpm._base import checks, connections, host_lists
from dpm._base.errors import Error
from dpm._base.host_lists import Hosts, parse
from dpm._launch.slurm import commands, records

_VARIABLES = "SLURM_", "SLURMD_", "PBS_", "LSB_", "PE_HOSTFILE"


def _learn_host_names(nodes: str) -> None:
    """A node's name need not be its host's."""
    if own := os.environ.get("SLURMD_NODENAME"):
        records.note_host_name(own, socket.gethostname())
    if nodes != own:
        with contextlib.suppress(commands.Silent):
            records.read_nodes(nodes)


def _from_slurm(nodes: str, tasks: str) -> Hosts:
    counts = [  # as in 4(x2),1
        int(count)
        for count, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", tasks)
        for _ in range(int(times or 1))
    ]
    _learn_host_names(nodes)
    try:
        names = [host_lists.hosts_of_nodes.get(it, it) for it in host_lists.expand(nodes)]
        return dict(zip(names, counts, strict=True))
    except ValueError as error:
        raise Error(
            f"cannot read Slurm's allocation of {tasks} tasks on {nodes} ({error}); name the hosts"
        ) from None


def _lines(path: str) -> list[list[str]]:
    return [words for line in Path(path).read_text().splitlines() if (words := line.split())]


def _from_nodefile(path: str) -> list[str]:
    """A line for each slot."""
    return [" ".join(words) for words in _lines(path)]


def _from_pairs(text: str) -> list[str]:
    """As in "a 4 b 2"."""
    words = text.split()
    if len(words) % 2:
        raise ValueError("each host needs its number of slots")
    return [f"{name}:{slots}" for name, slots in zip(words[::2], words[1::2], strict=True)]


def _from_pe_hostfile(path: str) -> list[str]:
    """A line for each host and queue: the host, its slots, the queue and the processors."""
    return [entry for words in _lines(path) for entry in _from_pairs(" ".join(words[:2]))]


_HOST_LISTS: list[tuple[str, str, Callable[[str], list[str]]]] = [
    ("PBS", "PBS_NODEFILE", _from_nodefile),
    ("LSF", "LSB_MCPU_HOSTS", _from_pairs),
    ("LSF", "LSB_DJOB_HOSTFILE", _from_nodefile),
    ("LSF", "LSB_HOSTS", str.split),
    ("Grid Engine", "PE_HOSTFILE", _from_pe_hostfile),
]


def allocated() -> Hosts:
    """Return the hosts of the scheduler's allocation that this process is in, with their slots."""
    nodes, tasks = os.environ.get("SLURM_JOB_NODELIST"), os.environ.get("SLURM_TASKS_PER_NODE")
    if nodes and tasks:
        return _from_slurm(nodes, tasks)
    for scheduler, variable, read in _HOST_LISTS:
        if value := os.environ.get(variable):
            try:
                if hosts := parse(read(value)):
                    return hosts
                raise ValueError("it names no host")
            except (OSError, ValueError) as error:
                raise Error(
                    f"cannot read {scheduler}'s allocation from {variable}={value:.200} ({error}); "
                    "name the hosts"
                ) from None
    return {}


def by_host_names(listed: Hosts) -> Hosts:
    """In an allocation, the user may have written Slurm's names for its nodes."""
    if not (listed and (nodes := os.environ.get("SLURM_JOB_NODELIST"))):
        return listed
    _learn_host_names(nodes)
    return parse(host_lists.spell(listed))


def allocated_cpus() -> Hosts:
    """As ``allocated``, with a slot for each of the CPUs that Slurm has given a task."""
    each = int(os.environ.get("SLURM_CPUS_PER_TASK", 1))
    return {name: slots * each for name, slots in allocated().items()}


def read_slurm_argument(slurm: object, listed: Hosts) -> list[str] | None:
    """Return the flags for sbatch that ``slurm=`` gives, or None if it asks for no nodes."""
    if slurm is None or slurm is False:
        return None
    if not isinstance(slurm, (bool, str)):
        raise TypeError(f"slurm must be True, or the flags for sbatch as a string, not {slurm!r}")
    if listed:
        raise ValueError("with slurm=, Slurm chooses the hosts; leave out hosts=")
    connections.require_reach(["other nodes"])
    return checks.words(slurm, "slurm=") if isinstance(slurm, str) else []


def forget_allocation() -> None:
    """Keep what this process launches on this host, which may be outside the allocation."""
    for name in [name for name in os.environ if name.startswith(_VARIABLES)]:
        del os.environ[name]
