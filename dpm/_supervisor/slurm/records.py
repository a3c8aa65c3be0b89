"""What Slurm says of the user's jobs and of its nodes."""

import math
import os
import re
import socket
from typing import NamedTuple

from dpm._base import host_lists
from dpm._supervisor.slurm import commands

_FIELDS = "JobID,State,NodeList,NumCPUs,StartTime,EndTime,PreemptTime,TimeLimit,Name,Reason"


class JobRecord(NamedTuple):
    state: str
    nodes: str
    cpus: int
    start: float  # by time.time(), and infinite if there is none
    end: float
    is_preempted: bool
    time_limit: str
    name: str
    reason: str

    @property
    def host(self) -> str:
        """Of a job that has one node."""
        return host_lists.hosts_of_nodes.get(self.nodes, self.nodes)


class NodeRecord(NamedTuple):
    partitions: list[str]  # the default one is also there as "*"
    cpus: int
    cores: int


def _moment(text: str) -> float:
    return float(text) if text.isdigit() else math.inf


def _number(text: str) -> int:
    return int(text) if text.isdigit() else 1


def read_jobs() -> dict[str, JobRecord]:
    """One user's jobs cost the controller least: for a list of ids, squeue fetches everyone's."""
    fields = _FIELDS.split(",")
    layout = ",".join(f"{field}:|" for field in fields)
    flags = ["--noheader", "--all", "--states=all", f"--user={os.getuid()}", f"--Format={layout}"]
    jobs = {}
    for line in commands.run(["squeue", *flags]).splitlines():
        if len(words := line.removesuffix("|").split("|", len(fields) - 1)) == len(fields):
            job, state, nodes, cpus, start, end, preempted, limit, name, reason = words
            times = _moment(start), _moment(end), preempted.isdigit()
            jobs[job] = JobRecord(state, nodes, _number(cpus), *times, limit, name, reason)
    return jobs


def note_host_name(node: str, host: str) -> None:
    """The first name counts, since this host knows its own best. An address is none."""
    is_known = node in host_lists.hosts_of_nodes or host in host_lists.hosts_of_nodes.values()
    is_own = node == os.environ.get("SLURMD_NODENAME") and host != socket.gethostname()
    is_name = host_lists.NAME.fullmatch(host) and not re.fullmatch(r"[\d.]+", host)
    if is_name and not (is_known or is_own) and host_lists.not_among({node: 1}, [host]):
        host_lists.hosts_of_nodes[node] = host


def read_nodes(names: str | None = None) -> dict[str, NodeRecord]:
    """Return none if the site keeps them private. It also notes the names of their hosts."""
    flags = ["--noheader", "--all", "--Node", "--format=%N %n %P %c %X %Y"]
    try:
        listed = commands.run(["sinfo", *flags, *[f"--nodes={names}"] * bool(names)])
    except commands.Refused:
        return {}
    nodes: dict[str, NodeRecord] = {}
    for words in map(str.split, listed.splitlines()):
        if len(words) == 6:
            name, host, partition, cpus, sockets, cores_each = words
            note_host_name(name, host)
            # Slurm's CPUs are cores at some sites, and hardware threads at others.
            cores = min(_number(cpus), _number(sockets) * _number(cores_each))
            node = nodes.setdefault(name, NodeRecord([], _number(cpus), cores))
            node.partitions.extend([partition.rstrip("*"), *"*" * partition.endswith("*")])
    return nodes


def own_job_in_full() -> str:
    """The last task of an array has the array's own id, which would mean all its tasks."""
    array, task = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
    return f"{array}_{task}" if array and task else os.environ.get("SLURM_JOB_ID", "")
