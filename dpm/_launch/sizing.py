"""Where a job should be, given the hosts that its source has now."""

from typing import NamedTuple

from dpm._base import host_lists
from dpm._base.host_lists import Hosts


class Target(NamedTuple):
    """What a launch is, or is to be."""

    size: int
    hosts: Hosts  # none: this one
    layout: Hosts | None = None  # the processes on each host, unless they fill the slots in order

    @property
    def where(self) -> str:
        return ", ".join(self.hosts) or "this host"


def fewest_hosts(available: Hosts, size: int) -> Target:
    """Take hosts in order until they have room for that size, or else all that there are."""
    hosts: Hosts = {}
    room = 0
    for name, slots in available.items():
        if room < size:
            hosts[name], room = slots, room + slots
    return Target(min(size, room), hosts)


def has_same_hosts(a: Hosts, b: Hosts) -> bool:
    return not (host_lists.not_among(a, b) or host_lists.not_among(b, a))
