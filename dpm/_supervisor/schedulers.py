"""The hosts that Slurm, PBS, LSF or Grid Engine has allocated to this job."""

import os
from collections.abc import Callable
from pathlib import Path

from dpm._base import checks, connections, host_lists
from dpm._base.errors import Error
from dpm._base.host_lists import Hosts, parse
from dpm._supervisor.slurm import allocation

_VARIABLES = "SLURM_", "SLURMD_", "PBS_", "LSB_", "PE_HOSTFILE"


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
    if hosts := allocation.read():
        return hosts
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
    allocation.learn_host_names(nodes)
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
