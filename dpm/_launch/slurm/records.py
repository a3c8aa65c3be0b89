"""What Slurm says of the user's jobs and of its nodes."""

import math
import os
from typing import NamedTuple

from dpm._launch.slurm import commands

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


def read_nodes() -> dict[str, NodeRecord]:
    """Return none if the site keeps them private."""
    try:
        listed = commands.run(["sinfo", "--noheader", "--all", "--Node", "--format=%N %P %c %Z"])
    except commands.Refused:
        return {}
    nodes: dict[str, NodeRecord] = {}
    for words in map(str.split, listed.splitlines()):
        if len(words) == 4:
            name, partition, cpus, threads = words
            cores = max(1, _number(cpus) // _number(threads))
            node = nodes.setdefault(name, NodeRecord([], _number(cpus), cores))
            node.partitions.extend([partition.rstrip("*"), *"*" * partition.endswith("*")])
    return nodes
