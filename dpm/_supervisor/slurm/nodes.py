"""Slurm as a source of hosts. A job cannot grow, so each further node is a job of its own."""

import contextlib
import math
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Collection, Mapping, Sequence

from dpm._base import host_lists
from dpm._base.errors import Error
from dpm._base.host_lists import Hosts
from dpm._supervisor.host_source import HostSource
from dpm._supervisor.slurm import allocation, commands, records
from dpm._supervisor.slurm.holdings import Holdings, Node
from dpm._supervisor.slurm.lease import Lease
from dpm._supervisor.slurm.order import Order
from dpm._supervisor.slurm.records import JobRecord, NodeRecord

_TURN_SECONDS = 0.2  # between looks at the lease's folder, which cost the controller nothing
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0  # between questions to the controller; each doubles
_ANSWER_SECONDS = 10
_STARTING = "PENDING", "CONFIGURING"
_FAILED = "FAILED", "OUT_OF_MEMORY"


class SlurmNodes(HostSource):
    """The thread alone talks to Slurm, and never while it holds the lock."""

    def __init__(self, sbatch_args: Sequence[str]) -> None:
        self._order = Order(sbatch_args)
        for program in "sbatch", "squeue", "scancel", "srun":
            if not shutil.which(program):
                raise Error(f"cannot get nodes from Slurm: there is no {program} on PATH")
        own_job = os.environ.get("SLURM_JOB_ID", "")
        own_hosts = allocation.read() if own_job else {}
        near = [name for name in own_hosts if not host_lists.far({name: 1})]
        self._held = Holdings(own_job, {name: own_hosts[name] for name in [*near, *own_hosts]})
        self._lock = threading.Lock()
        self._refusal: str | None = None
        self._silence: str | None = None
        self._may_submit = True  # not after a refusal, until something has changed
        self._has_new_node = False  # since ``hosts`` was last called
        self._has_collided = False  # two jobs on one node, after which they go one at a time
        self._cluster: dict[str, NodeRecord] | None = None
        self._latest_slots: int | None = None
        self._exclusion = ""  # that the queued jobs have
        self._signs: set[str] = set()
        self._pause, self._asked_at = _FIRST_PAUSE, -math.inf
        self._askers: list[threading.Event] = []  # who wait for the next answer
        self._pid, self._is_closed = os.getpid(), False
        self._wake = threading.Event()
        self._lease = Lease()
        self._thread = threading.Thread(target=self._serve, name="dpm-slurm", daemon=True)
        self._thread.start()

    def hosts(self) -> Hosts:
        with self._lock:
            self._has_new_node = False
            return self._held.hosts()

    def slurm_jobs(self) -> Mapping[str, str]:
        with self._lock:
            return {name: node.job for name, node in self._held.nodes.items()}

    def want(self, size: int) -> None:
        with self._lock:
            self._held.wish, self._refusal = size, None
            self._may_submit, self._has_collided = True, False
        self._wake.set()

    def describe_wait(self) -> str | None:
        with self._lock:
            if not (count := max(len(self._held.queued), self._jobs_needed() * self._may_submit)):
                return None
            reasons = dict.fromkeys(filter(None, self._held.queued.values()))
            why = self._silence or ", ".join(reasons) or "just asked"
            rest = f", and for no more: {self._refusal}" if self._refusal else ""
        return f"waiting for {count} node{'s' * (count > 1)} from Slurm ({why}){rest}"

    def take_refusal(self) -> str | None:
        with self._lock:
            # What Slurm has accepted comes first.
            if not self._refusal or self._held.queued or self._has_new_node:
                return None
            refusal, self._refusal = self._refusal, None
            self._held.wish = min(self._held.wish, sum(self._held.hosts().values()))
        return refusal

    def find_lost(self) -> list[str]:
        answered = threading.Event()
        with self._lock:
            self._askers.append(answered)
        self._wake.set()
        answered.wait(_ANSWER_SECONDS)
        with self._lock:
            return [name for name, node in self._held.nodes.items() if node.is_lost]

    def retire(self, names: Collection[str]) -> None:
        with self._lock:
            for name in self._held_among(names):
                self._held.nodes[name].is_retired = True
        self._wake.set()

    def keep_only(self, names: Collection[str]) -> None:
        with self._lock:
            if self._held.keep_only(self._held_among(names)):
                self._may_submit, self._refusal = True, None  # a limit on jobs may now leave room
                self._wake.set()

    def close(self) -> None:
        if os.getpid() != self._pid or self._is_closed:  # a fork does not own the nodes
            return
        self._is_closed = True
        self._wake.set()
        self._thread.join(_FIRST_PAUSE)
        with self._lock:
            self._held = Holdings("", {})
        self._lease.end()

    def _held_among(self, names: Collection[str]) -> set[str]:
        held = dict.fromkeys(self._held.nodes, 1)
        return held.keys() - host_lists.not_among(held, names)

    def _serve(self) -> None:
        while not self._is_closed:
            self._lease.keep_renewed()
            with self._lock:
                askers, self._askers = self._askers, []
            if askers:
                self._asked_at = -math.inf
            if not self._silence or self._is_due():
                self._take_turn()
            for asker in askers:
                asker.set()
            self._wake.wait(_TURN_SECONDS)
            self._wake.clear()

    def _take_turn(self) -> None:
        with self._lock:
            has_question = self._silence or self._held.jobs() or self._held.missing_slots()
        try:
            if self._is_due() and has_question:
                self._ask()
            self._give_back()
            self._submit()
            self._silence = None
        except commands.Silent as error:
            self._silence, self._asked_at = f"it does not answer: {error}", time.monotonic()

    def _is_due(self) -> bool:
        if (signs := self._lease.signs()) != self._signs:
            with self._lock:
                if (signs ^ self._signs) & self._held.jobs():
                    self._pause = _FIRST_PAUSE
            self._signs = signs
        return time.monotonic() >= self._asked_at + self._pause

    def _ask(self) -> None:
        self._asked_at, self._pause = time.monotonic(), min(2 * self._pause, _LONGEST_PAUSE)
        try:
            jobs = records.read_jobs()
        except commands.Refused as error:  # which says nothing about the jobs
            raise commands.Silent(error) from None
        if self._cluster is None:
            self._cluster = records.read_nodes()
        own = jobs.get(self._held.own_job)
        if own:
            self._order.inherit_time_limit(own)
        with self._lock:
            known = self._held.jobs() | self._held.to_cancel
            for job, record in jobs.items():
                # An sbatch that heard no answer may have submitted one all the same.
                is_unknown = record.name == self._lease.job_name and job not in known
                if is_unknown and record.state in (*_STARTING, "RUNNING"):
                    self._held.queued[job] = ""
            for job in list(self._held.queued):
                self._follow_queued(job, jobs.get(job))
            for node in self._held.nodes.values():
                if node.job != self._held.own_job:
                    self._follow_running(node, jobs.get(node.job), own)

    def _follow_queued(self, job: str, record: JobRecord | None) -> None:
        if record and record.state in _STARTING:
            self._held.queued[job] = "" if record.reason == "None" else record.reason
            return
        del self._held.queued[job]
        if record is None or (record.state != "RUNNING" and not record.nodes):
            self._refuse(f"Slurm's job {job} was {record.state if record else 'gone'} while queued")
        elif record.state in _FAILED:
            self._refuse_after_failure(job, record)
        elif record.state != "RUNNING":
            self._held.to_cancel.add(job)
        elif host_lists.not_among({record.host: 1}, [*self._held.nodes, *self._held.to_return]):
            self._latest_slots = self._order.slots_given(record, self._cluster or {})
            self._held.nodes[record.host] = Node(job, self._latest_slots)
            self._has_new_node = True
        else:
            self._held.to_cancel.add(job)
            self._has_collided = True
            self._order.avoids_held = True  # a partition may share even whole nodes

    def _follow_running(self, node: Node, record: JobRecord | None, own: JobRecord | None) -> None:
        if record is None or record.state != "RUNNING" or record.is_preempted:
            if record and record.state in _FAILED and not node.is_retired:
                self._refuse_after_failure(node.job, record)
            node.is_retired = node.is_lost = True
        else:
            outlasts_us = own is not None and record.end >= own.end
            node.start, node.end = record.start, math.inf if outlasts_us else record.end

    def _refuse_after_failure(self, job: str, record: JobRecord) -> None:
        self._refuse(
            f"Slurm's job {job} could not hold {record.nodes} ({record.state}). The node must "
            f"share this Python and the folder {self._lease.folder.parent}; to see the job's "
            "output, give sbatch --output=FILE"
        )

    def _refuse(self, reason: str) -> None:
        self._refusal, self._may_submit = reason, False

    def _jobs_needed(self) -> int:
        missing = self._held.missing_slots()
        slots = self._latest_slots or self._order.most_slots(self._cluster or {})
        return math.ceil(missing / slots) if slots else min(missing, 1)

    def _give_back(self) -> None:
        with self._lock:
            self._held.cancel_queued(beyond=self._jobs_needed())
            jobs, own_nodes = set(self._held.to_cancel), dict(self._held.to_return)
        if jobs:
            with contextlib.suppress(commands.Refused):  # they have ended already
                commands.run(["scancel", *jobs])
            with self._lock:
                self._held.to_cancel -= jobs
        if own_nodes:
            self._shrink_own_job(own_nodes)

    def _shrink_own_job(self, leaving: dict[str, Node]) -> None:
        job = self._held.own_job
        with self._lock:
            nodes = self._held.nodes | self._held.to_return
        kept = [name for name, node in nodes.items() if node.job == job and name not in leaving]
        names = ",".join(map(host_lists.node_of, kept))
        try:
            with tempfile.TemporaryDirectory() as folder:  # for the scripts that scontrol writes
                commands.run(
                    [
                        "scontrol",
                        "update",
                        f"JobId={records.own_job_in_full()}",
                        f"NodeList={names}",
                    ],
                    "",
                    folder,
                )
            is_refused = False
        except (commands.Refused, OSError):
            is_refused = True
        with self._lock:
            for name, node in leaving.items():
                self._held.to_return.pop(name, None)  # close() may have come first
                if is_refused:  # it is paid for, so the job may as well use it
                    node.is_returnable = False
                    self._held.nodes[name] = node

    def _submit(self) -> None:
        self._update_exclusion()
        while self._cluster is not None and not self._is_closed:
            with self._lock:
                limit = min(self._jobs_needed(), 1 if self._has_collided else math.inf)
                if not self._may_submit or len(self._held.queued) >= limit:
                    return
                command = self._order.command(
                    self._lease.job_name, self._lease.environment_file, self._node_names()
                )
                wish = self._held.wish
            try:
                said = commands.run(command, self._lease.batch_script())
                # A site's filter may print first, and ";cluster" may follow.
                job = said.strip().rpartition("\n")[2].partition(";")[0]
                if not job.isdigit():
                    raise commands.Refused(f"sbatch gave no job's number, but {said!r}")
            except commands.Refused as error:
                with self._lock:
                    if self._held.wish == wish:
                        self._refuse(f"Slurm refused a node: {error}")
                return
            with self._lock:
                self._held.queued[job] = ""
            self._pause, self._asked_at = _FIRST_PAUSE, time.monotonic()

    def _node_names(self) -> list[str]:
        return list(map(host_lists.node_of, self._held.nodes))

    def _update_exclusion(self) -> None:
        """Keep queued jobs off the nodes that have come, and let them have those that left."""
        with self._lock:
            exclusion, jobs = self._order.exclusion(self._node_names()), ",".join(self._held.queued)
        if jobs and exclusion != self._exclusion:
            with contextlib.suppress(commands.Refused):  # one has just started
                commands.run(["scontrol", "update", f"JobId={jobs}", f"ExcNodeList={exclusion}"])
        self._exclusion = exclusion
