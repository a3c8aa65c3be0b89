"""How many workers there should be, and where. Each turn brings the staff nearer to that."""

import math
import os
import socket
import time
from concurrent.futures import Future
from typing import NamedTuple

from dpm import _core
from dpm._base import host_lists
from dpm._base.errors import SpawnError
from dpm._base.host_lists import Hosts
from dpm._base.stderr import say
from dpm._executor.manager import placement
from dpm._executor.manager.staff import ACTIVE, ENDING, LEAVING, STARTING, Staff
from dpm._executor.messages import Settings
from dpm._supervisor import launcher
from dpm._supervisor.host_source import HostSource

_MOST_FAILURES = 3  # of starts in a row, after which a host is left alone
_MOST_BAD_NODES = 2  # in a row, after which Slurm is asked for no more


class _Patience(NamedTuple):
    queue_seconds: float  # that tasks wait before workers are added
    idle_seconds: float  # that a worker is idle before it goes


_ON_OWN_HOSTS, _ON_SLURM = _Patience(0.05, 3), _Patience(2, 30)


class Sizer:
    def __init__(self, settings: Settings, staff: Staff, source: HostSource | None) -> None:
        self.least, self.most = settings.least, settings.most
        self.wanted = self.most if self.least is None else self.least
        self.is_closing = False
        self._staff, self._source, self._ranks = staff, source, settings.ranks
        self._is_launched = bool(settings.launched)
        self._was_resized = False
        self._listed = settings.hosts or {socket.gethostname(): len(os.sched_getaffinity(0))}
        self._patience = _ON_SLURM if source else _ON_OWN_HOSTS
        self._queued_since = math.inf
        self._barred: dict[str, str] = {}  # each host, with the reason
        self._bad_nodes = 0
        self._wish = -1
        self._reached: Future[None] | None = None

    @property
    def size(self) -> int:
        return len(self._staff.having(ACTIVE, LEAVING))

    def hosts(self) -> Hosts:
        listed = self._source.hosts() if self._source else self._listed
        return {name: slots for name, slots in listed.items() if name not in self._barred}

    def watch(self) -> Future[None]:
        """Return a future for when the size has been reached, or another is asked for."""
        if self._reached:
            self._reached.set_result(None)
        self._reached = Future()
        return self._reached

    def close(self) -> None:
        if self._reached:
            self._reached.set_exception(SpawnError("the executor ended before it answered"))

    def resize(self, size: int, refit: int, hosts: Hosts) -> Future[None]:
        self._was_resized = True
        if self._is_launched and hosts:
            raise SpawnError("its workers are the launcher's processes, which cannot change hosts")
        if self._is_launched and size > len(self._staff.foremen):
            raise SpawnError(
                f"the launcher's processes are enough for a size of {len(self._staff.foremen)}, "
                f"not {size}. Run the script with plain python to grow beyond them"
            )
        if refit == _core.FIT_HOSTS:
            if self._source:
                raise SpawnError("Slurm chooses this executor's hosts; give only a size")
            known = {name.lower(): name for name in [*self._listed, socket.gethostname()]}
            self._listed = {known.get(name.lower(), name): slots for name, slots in hosts.items()}
            size = size or max(sum(hosts.values()) // self._ranks, 1)
            for worker in placement.beyond_slots(
                self._staff.having(STARTING, ACTIVE), self._listed
            ):
                self._staff.let_go(worker)
        elif hosts:
            size = self._drain(hosts, size)
        self._barred.clear()
        self._staff.failures.clear()
        self._bad_nodes, self._wish = 0, -1
        self._set_limit(size)
        return self.watch()

    def _drain(self, hosts: Hosts, size: int) -> int:
        present = self._source.hosts() if self._source else self._listed
        if unknown := host_lists.not_among(hosts, present):
            raise SpawnError(f"{unknown[0]} is not among its hosts, which are {', '.join(present)}")
        staying = {name: present[name] for name in host_lists.not_among(present, hosts)}
        if self._source:
            self._source.retire(hosts)
        elif not staying:
            raise SpawnError("that would leave it no host")
        self._listed = staying
        workers = self._staff.having(STARTING, ACTIVE)
        leaving = sum(not worker.layout.keys() <= staying.keys() for worker in workers)
        return size or max(self.most - leaving, 1)

    def _set_limit(self, size: int) -> None:
        self.wanted = self.most = size
        self.least = self.least and min(self.least, size)

    def _follow_queue(self, least: int) -> None:
        staff, now = self._staff, time.monotonic()
        staying = staff.having(STARTING, ACTIVE)
        demand = sum(bool(worker.task) for worker in staying) + staff.waiting_count
        self._queued_since = min(self._queued_since, now) if staff.waiting_count else math.inf
        if now - self._queued_since >= self._patience.queue_seconds:
            self.wanted = max(self.wanted, min(demand, self.most))
        elif not (self._reached or staff.waiting_count):
            self.wanted = max(min(self.wanted, len(staying)), least)
            idle = [it for it in staying if it.idle_seconds >= self._patience.idle_seconds]
            for worker in placement.in_order_of_leaving(idle, self.hosts())[: self.wanted - least]:
                staff.let_go(worker)
                self.wanted -= 1

    def _fall_short(self, reason: str, is_final: bool) -> None:
        """Raises SpawnError if the executor can do no work any more."""
        staying = len(self._staff.having(STARTING, ACTIVE))
        if is_final and not staying:
            raise SpawnError(reason)
        if staying and (is_final or self._reached):
            self._set_limit(staying)
        # Under Slurm it starts with the nodes that it gets.
        if self._reached and (self._was_resized or not (self._source and staying)):
            reached, self._reached = self._reached, None
            reached.set_exception(SpawnError(reason))
        else:
            say(f"{reason}. The executor goes on with the workers that it can get")

    def _heed_failures(self) -> None:
        if self._staff.having(ACTIVE):
            self._bad_nodes = 0
        for host, reasons in self._staff.failures.items():
            if len(reasons) >= _MOST_FAILURES and host not in self._barred:
                self._barred[host] = reasons[-1]
                self._bad_nodes += 1
                if self._source:
                    self._source.retire([host])
                    self._fall_short(reasons[-1], self._bad_nodes >= _MOST_BAD_NODES)
                else:
                    self._fall_short(reasons[-1], is_final=False)
        if not (self._source or self._staff.workers or self.hosts()):
            raise SpawnError([*self._barred.values()][-1])

    def _shrink(self, hosts: Hosts) -> None:
        staff = self._staff
        for worker in staff.having(STARTING, ACTIVE):
            if worker.layout.keys() - hosts.keys() - self._barred.keys():
                staff.let_go(worker)
        staying = staff.having(STARTING, ACTIVE)
        if len(staying) > self.wanted:
            for worker in placement.in_order_of_leaving(staying, hosts)[
                : len(staying) - self.wanted
            ]:
                staff.let_go(worker)

    def _grow(self, hosts: Hosts) -> None:
        staff = self._staff
        for worker in staff.having(LEAVING):
            staying = [*staff.having(STARTING, ACTIVE), worker]
            if self._count_missing() > 0 and worker not in placement.beyond_slots(staying, hosts):
                staff.keep(worker)
        missing = self._count_missing()
        if missing <= 0:
            return
        if self._is_launched:
            for foreman in [it for it in staff.foremen.values() if not it.workers][:missing]:
                staff.start_under(foreman)
            return
        used = placement.count_processes(staff.having(STARTING, ACTIVE))
        route = launcher.Route(slurm_jobs=dict(self._source.slurm_jobs()) if self._source else {})
        for _ in range(missing):
            layout = placement.place(hosts, used, self._ranks, not (self._source or self._barred))
            if layout is None:
                break
            used.update(layout)
            staff.start(layout, route)

    def _count_missing(self) -> int:
        return self.wanted - len(self._staff.having(STARTING, ACTIVE))

    def _free_hosts(self, hosts: Hosts) -> None:
        """The foreman of this host stays, so that the next worker starts at once."""
        foremen = self._staff.foremen.values()
        for foreman in foremen:
            is_near = foreman.forks and not host_lists.far(foreman.layout)
            stays = not self.is_closing and (is_near or foreman.is_users)
            if foreman.is_available and not (foreman.workers or stays):
                foreman.dismiss(None if foreman.forks else math.inf)  # a group may have threads
        if self._source:
            if self._wish != self.wanted * self._ranks:
                self._wish = self.wanted * self._ranks
                self._source.want(self._wish)
            in_use = {name for foreman in foremen for name in foreman.layout}
            if self._count_missing() <= 0:
                self._source.retire([name for name in host_lists.far(hosts) if name not in in_use])
            self._source.keep_only(in_use)

    def turn(self) -> None:
        if self.is_closing:
            self.wanted = 0
        else:
            self._heed_failures()
            if self.least is not None:
                self._follow_queue(self.least)
        hosts = self.hosts()
        self._shrink(hosts)
        self._grow(hosts)
        if self._source and not self.is_closing and (refusal := self._source.take_refusal()):
            self._fall_short(refusal, is_final=True)  # only now that it uses what has come
        self._free_hosts(hosts)
        staff = self._staff
        is_settled = not staff.having(STARTING, LEAVING, ENDING) and self.size == self.wanted
        is_clear = all(it.is_available for it in staff.foremen.values())
        if self._reached and is_settled and is_clear and not self.is_closing:
            reached, self._reached = self._reached, None
            reached.set_result(None)
