"""The nodes that a job has and has asked for, and what follows from its wish. It asks nobody."""

import math
import time
from collections.abc import Collection
from dataclasses import dataclass

from dpm._base.host_lists import Hosts

# Before a node's time limit: at most these seconds, and at most this part of its whole time.
_REPLACE_BEFORE = 1800, 1 / 2
_LEAVE_BEFORE = 300, 1 / 4


@dataclass
class Node:
    job: str
    slots: int
    start: float = 0  # by time.time()
    end: float = math.inf
    is_retired: bool = False
    is_lost: bool = False  # and so retired
    is_returnable: bool = True

    def _is_within(self, seconds: float, part: float) -> bool:
        return self.end - time.time() < min(seconds, part * (self.end - self.start))

    @property
    def is_usable(self) -> bool:
        return not self.is_retired and not self._is_within(*_LEAVE_BEFORE)

    @property
    def is_lasting(self) -> bool:
        return not self.is_retired and not self._is_within(*_REPLACE_BEFORE)


class Holdings:
    def __init__(self, own_job: str, own_hosts: Hosts) -> None:
        self.own_job = own_job
        self.nodes = {name: Node(own_job, slots) for name, slots in own_hosts.items()}
        if own_hosts:
            next(iter(self.nodes.values())).is_returnable = False  # the batch host
        self.queued: dict[str, str] = {}  # each job with Slurm's reason, the oldest first
        self.wish = 0
        # What Slurm has yet to be told.
        self.to_cancel: set[str] = set()
        self.to_return: dict[str, Node] = {}  # of the own job

    def hosts(self) -> Hosts:
        usable = [(name, node) for name, node in self.nodes.items() if node.is_usable]
        usable.sort(key=lambda pair: (pair[1].job != self.own_job, not pair[1].is_lasting))
        return {name: node.slots for name, node in usable}

    def jobs(self) -> set[str]:
        """Return those that were submitted for a node, and are still wanted."""
        return {*self.queued, *(node.job for node in self.nodes.values())} - {self.own_job}

    def missing_slots(self) -> int:
        lasting = sum(node.slots for node in self.nodes.values() if node.is_lasting)
        return max(0, self.wish - lasting)

    def cancel_queued(self, beyond: int) -> None:
        for job in list(self.queued)[beyond:]:
            del self.queued[job]
            self.to_cancel.add(job)

    def keep_only(self, names: Collection[str]) -> bool:
        """Return whether any node is to be given back."""
        needed, slots, before = set(names), 0, len(self.nodes)
        for name, more in self.hosts().items():
            if slots < self.wish:
                needed.add(name)
            slots += more
        for name, node in list(self.nodes.items()):
            if node.is_returnable and name not in needed:
                del self.nodes[name]
                if node.job == self.own_job:
                    self.to_return[name] = node
                else:
                    self.to_cancel.add(node.job)
        return len(self.nodes) < before
