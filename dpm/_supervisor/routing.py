"""Whether a resize from outside can be made in place, or takes another launch."""

import math

from dpm import _core
from dpm._base import host_lists, size_limit
from dpm._base.errors import Error
from dpm._base.host_lists import Hosts
from dpm._base.request_forms import RELEASE_HOSTS
from dpm._link.messages import Terms, View, Wish

_MOST_PER_CORE = 64  # a launch far beyond that could bring its hosts down


def needs_a_launch(view: View, terms: Terms, size: int, refit: int, hosts: Hosts) -> bool:
    if refit == _core.FIT_HOSTS:
        return bool(view.lacks(hosts)) or not terms.can_spawn
    if refit == _core.DRAIN_HOSTS:
        return size > 0 and not terms.can_spawn
    return refit == RELEASE_HOSTS or size > (terms.room or math.inf)


def require_in_place(view: View, refit: int, hosts: Hosts) -> None:
    lacking = view.lacks(hosts) if refit == _core.FIT_HOSTS else []
    if lacking or refit == RELEASE_HOSTS:
        raise Error(
            f"this launch cannot {'use' if lacking else 'release'} "
            f"{', '.join(lacking or hosts)}, so the job goes on as it is. That takes a "
            "handover, for which `dpm run` must have launched it on all of MPI.COMM_WORLD"
        )


def _without(view: View, released: Hosts, size: int) -> tuple[int, Hosts]:
    """Return the size and the hosts that are left."""
    if unknown := view.lacks(released):
        raise Error(f"the job is not on {', '.join(unknown)}")
    hosts = view.open_hosts()
    hosts = {name: hosts[name] for name in host_lists.not_among(hosts, released)}
    members = [host for _, _, rank, host, _ in view.processes if rank >= 0]
    size = size or sum(bool(host_lists.not_among({host: 1}, released)) for host in members)
    if not (hosts and size):
        raise Error(
            "that would release every member. Give a size too, or with --hosts somewhere to go"
        )
    return size, hosts


def make_wish(view: View, cores: int, size: int, refit: int, hosts: Hosts) -> Wish:
    if refit in (RELEASE_HOSTS, _core.DRAIN_HOSTS):
        size, hosts = _without(view, hosts, size)
    size = size or sum(hosts.values())
    if size > view.size_limit > 0:
        raise ValueError(f"the job's arrays allow {view.size_limit} members, not {size}")
    most = _MOST_PER_CORE * (cores or size_limit.count_cores()) * len(hosts)
    if hosts and size > most:
        raise ValueError(f"a launch on those hosts starts at most {most} members, not {size}")
    return Wish(size, hosts or None)
