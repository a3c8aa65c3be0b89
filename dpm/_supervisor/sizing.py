"""Where a job should be, given the hosts that its source has now."""

import time
from collections.abc import Callable
from typing import NamedTuple

from dpm._base import host_lists
from dpm._base.errors import SpawnError
from dpm._base.host_lists import Hosts
from dpm._base.stderr import say
from dpm._supervisor.host_source import HostSource

_LOOK_SECONDS = 0.05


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


def await_hosts(source: HostSource, size: int, check: Callable[[], None] = lambda: None) -> Target:
    """Return as soon as there is one host. ``check`` may raise, to end the wait."""
    source.want(size)
    told = None
    while not (hosts := source.hosts()):
        if refusal := source.take_refusal():
            raise SpawnError(refusal)
        check()
        if (text := source.describe_wait()) and text != told:
            say(told := text)
        time.sleep(_LOOK_SECONDS)
    return fewest_hosts(hosts, size)


def has_same_hosts(a: Hosts, b: Hosts) -> bool:
    return not (host_lists.not_among(a, b) or host_lists.not_among(b, a))
