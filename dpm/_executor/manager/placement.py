"""Choosing the hosts of a new worker, and the workers that leave."""

import collections
from collections.abc import Iterable

from dpm._base.host_lists import Hosts
from dpm._executor.manager.staff import STARTING, Worker


def count_processes(workers: Iterable[Worker]) -> collections.Counter[str]:
    used = collections.Counter[str]()
    for worker in workers:
        used.update(worker.layout)
    return used


def place(
    hosts: Hosts, used: collections.Counter[str], ranks: int, may_overfill: bool
) -> Hosts | None:
    """Fill the slots in order, so that the last hosts can be given back. Prefer a single host."""
    free = {name: slots - used[name] for name, slots in hosts.items() if slots > used[name]}
    for name, slots in free.items():
        if slots >= ranks:
            return {name: ranks}
    if sum(free.values()) >= ranks:
        layout: Hosts = {}
        for name, slots in free.items():
            if missing := ranks - sum(layout.values()):
                layout[name] = min(slots, missing)
        return layout
    if not (may_overfill and hosts):
        return None
    return {min(hosts, key=lambda name: used[name] / hosts[name]): ranks}


def beyond_slots(workers: list[Worker], hosts: Hosts) -> list[Worker]:
    """Return those for which no slots are left once the earlier ones have theirs."""
    used, extra = collections.Counter[str](), []
    for worker in workers:
        if all(used[name] + count <= hosts.get(name, 0) for name, count in worker.layout.items()):
            used.update(worker.layout)
        else:
            extra.append(worker)
    return extra


def in_order_of_leaving(workers: list[Worker], hosts: Hosts) -> list[Worker]:
    """Those beyond a host's slots go first, then those of the last hosts."""
    places = {name: index for index, name in enumerate(hosts)}
    used, keys = collections.Counter[str](), dict[int, tuple[float, int, int]]()
    for worker in sorted(workers, key=lambda it: (it.state == STARTING, not it.task, it.number)):
        used.update(worker.layout)
        load = max(max(used[name] / hosts.get(name, 1), 1) for name in worker.layout)
        last = max(places.get(name, len(places)) for name in worker.layout)
        keys[worker.number] = load, last, len(keys)
    return sorted(workers, key=lambda worker: keys[worker.number], reverse=True)
