"""What to ask sbatch for, so as to hold one more node, and how many slots that brings."""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from dpm._supervisor.slurm import sbatch_options
from dpm._supervisor.slurm.records import JobRecord, NodeRecord

_INHERITED = {
    "partition": "SLURM_JOB_PARTITION",
    "account": "SLURM_JOB_ACCOUNT",
    "qos": "SLURM_JOB_QOS",
    "cpus-per-task": "SLURM_CPUS_PER_TASK",
    "ntasks-per-node": "SLURM_NTASKS_PER_NODE",
}


class Order:
    """A node is whole, with a slot for each core, unless its tasks are given or inherited."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self._arguments, given = list(arguments), sbatch_options.read(arguments)
        inherited = {name: os.environ.get(variable, "") for name, variable in _INHERITED.items()}
        self._has_own_partition = "partition" in given
        if self._has_own_partition:  # whose rules may differ
            del inherited["qos"]
        if "ntasks" in given or not inherited["ntasks-per-node"].isdecimal():
            del inherited["ntasks-per-node"]
        self._defaults = {name: value for name, value in inherited.items() if value}
        self._options = self._defaults | given
        self._tasks = int(self._options.get("ntasks") or self._options.get("ntasks-per-node") or 0)
        self._cpus_per_task = int(self._options.get("cpus-per-task", 1))
        self.avoids_held = bool(self._tasks) and given.get("exclusive") != ""

    def inherit_time_limit(self, job: JobRecord) -> None:
        """A node with the same limit starts later, and so lasts as long as that job."""
        if not self._has_own_partition and job.time_limit[:1].isdigit():
            self._defaults["time"] = job.time_limit

    def exclusion(self, held: Collection[str]) -> str:
        """Name the nodes to avoid. Slurm would put two jobs on one that has room for both."""
        avoided = [self._options.get("exclude", ""), *sorted(held) * self.avoids_held]
        return ",".join(filter(None, avoided))

    def command(self, name: str, environment_file: Path, held: Collection[str]) -> list[str]:
        exclusion = self.exclusion(held)
        return [
            *["sbatch", "--parsable", f"--job-name={name}", "--nodes=1"],
            *["--output=/dev/null", "--no-requeue", f"--export-file={environment_file}"],
            *["--exclusive"] * (not self._tasks),
            *(f"--{option}={value}" for option, value in self._defaults.items()),
            *self._arguments,
            *[f"--exclude={exclusion}"] * bool(exclusion),
        ]

    def _slots_of(self, node: NodeRecord) -> int:
        return max(1, min(node.cores, node.cpus // self._cpus_per_task))

    def slots_given(self, job: JobRecord, nodes: Mapping[str, NodeRecord]) -> int:
        node = nodes.get(job.nodes, NodeRecord([], job.cpus, job.cpus))
        return self._tasks or self._slots_of(node)

    def most_slots(self, nodes: Mapping[str, NodeRecord]) -> int | None:
        """Return what one job brings at best, if that is known."""
        partitions = self._options.get("partition") or os.environ.get("SBATCH_PARTITION", "*")
        named = set(partitions.split(","))
        slots = [self._slots_of(node) for node in nodes.values() if named & set(node.partitions)]
        return self._tasks or max(slots, default=None)
