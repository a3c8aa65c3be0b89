"""``dpm run``: it launches the script, and launches it again for a handover or after a death."""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import secrets
import signal
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from dpm import _core
from dpm._base import connections, early_warning, entry_points, host_lists, networks, private_folder
from dpm._base.errors import Error, UsageError
from dpm._base.host_lists import Hosts
from dpm._base.run_options import RunOptions
from dpm._base.stderr import say
from dpm._checkpoint.saver import STOPPED_STATUS
from dpm._control import registry
from dpm._handover.messages import Request, Terms
from dpm._handover.post import FolderPost, MemoryPost, Post
from dpm._launch import finishing, launcher, monitor, reaper, sizing
from dpm._launch.handovers import Handovers
from dpm._launch.host_source import HostSource
from dpm._launch.launch import Launch, answers
from dpm._launch.monitor import Monitor
from dpm._launch.sizing import Target

_TURN_SECONDS = 0.04
_LAST_WORDS_SECONDS = 0.2  # of a launch that has ended
_PROBES = 16  # at a time
_MOST_CALLS = 500  # that a relaunch is told of, since they go into one environment variable


class Plan(NamedTuple):
    """What the user has asked of ``dpm run``."""

    program: list[str]  # the script and its arguments, or for the demo a whole command
    target: Target
    options: RunOptions = RunOptions()  # without a script_name, the job cannot be handed over
    route: launcher.Route = launcher.DIRECT
    source: HostSource | None = None
    relaunches: int | None = None  # None without --recover


class _Stopped(Exception):
    """A signal has come while no launch was running."""


@contextlib.contextmanager
def _noting_signals() -> Iterator[collections.deque[int]]:
    heard = collections.deque[int]()
    with contextlib.ExitStack() as undo:
        for number in reaper.SIGNALS:
            if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:  # nohup
                # UCX may have caught it behind Python's back, and then no child would ignore it.
                signal.signal(number, signal.SIG_IGN)
            else:
                earlier = signal.signal(number, lambda number, _: heard.append(number))
                undo.callback(signal.signal, number, earlier)
        heard.extend(early_warning.pending)
        yield heard


def supervise(plan: Plan) -> int:
    """Run the script until it has finished or failed, and return its exit status."""
    with contextlib.ExitStack() as undo:
        heard = undo.enter_context(_noting_signals())
        if plan.source:
            undo.callback(plan.source.close)
        try:
            return _Supervisor(plan, heard, undo).run()
        except _Stopped:
            if heard[0] in (signal.SIGINT, signal.SIGHUP):
                return 128 + heard[0]
            say("stopped between two launches, as asked")
            return STOPPED_STATUS


class _Supervisor:
    def __init__(
        self, plan: Plan, heard: collections.deque[int], undo: contextlib.ExitStack
    ) -> None:
        self._plan, self._heard, self._undo = plan, heard, undo
        self._numbers, self._job = itertools.count(), secrets.token_hex(8)
        undo.callback(registry.forget_job, self._job)
        self._generation = 0  # DPM_LAUNCH of the launch that has the job
        self._monitors: dict[int, Monitor] = {}
        self._saved: dict[int, list[int]] = {}  # the furthest of what the monitors have seen
        self._has_advanced = False
        self._first_calls: dict[str, list[str]] = {}  # likewise, the first
        self._protection: Any = None  # that the monitors have seen last
        self._journals = None if plan.relaunches is None else self._name_journals()
        self._signal: int | None = None  # the first that was passed on
        self._queues = plan.source is not None and not plan.source.is_followed
        self._spans_hosts = plan.source is not None or bool(host_lists.far(plan.target.hosts))
        self._tolerates_faults = plan.relaunches is not None and monitor.choose_fault_tolerance(
            plan.route, self._spans_hosts
        )
        self._memory = MemoryPost()
        self._server = self._open_server()
        self._post: Post = self._memory
        self._where: Any = self._server and self._server.address
        if plan.options.script_name and not (self._server and self._server.address.tcp):
            folder = undo.enter_context(contextlib.closing(FolderPost.make(private_folder.path())))
            self._post, self._where = folder, str(folder.folder)

    def _name_journals(self) -> str | None:
        try:
            folder, start = private_folder.path(), f"appended-{secrets.token_hex(8)}-"
        except (Error, OSError):
            return None

        @self._undo.callback
        def remove() -> None:
            for path in folder.glob(f"{start}*"):
                path.unlink(missing_ok=True)

        return str(folder / start)

    def _open_server(self) -> connections.Server | None:
        listen = networks.chosen(self._spans_hosts, with_port=False)
        if not listen and self._plan.relaunches is None:
            return None
        try:
            server = connections.Server(self._serve, listen)
        except ValueError:
            if self._plan.relaunches is not None:
                raise
            return None  # the address may be that of the job's first host
        return self._undo.enter_context(contextlib.closing(server))

    def _serve(self, connection: Connection[Any, Any], hello: connections.Request) -> None:
        if hello.get("ask") == "post":
            self._memory.serve(connection)
        else:
            self._monitors[hello["launch"]].attend(connection, hello)

    def _route(self) -> launcher.Route:
        source = self._plan.source
        return self._plan.route._replace(slurm_jobs=dict(source.slurm_jobs()) if source else {})

    def _terms(self, number: int, target: Target, is_successor: bool) -> Terms:
        can_spawn = self._plan.route.launcher != "srun"
        slots = max(sum(target.hosts.values()), target.size) if self._queues else None
        room = slots if can_spawn else target.size
        return Terms(self._where, number, is_successor, room, can_spawn, self._queues)

    def _start(self, target: Target, is_successor: bool = False, protection: Any = None) -> Launch:
        plan, number, route = self._plan, next(self._numbers), self._route()
        options = plan.options._replace(
            tolerates_faults=self._tolerates_faults,
            is_relaunch=number > 0 and not is_successor,
            has_terminal=os.isatty(2),
            protection=protection,
            journals=self._journals,
            job=self._job,
        )
        if options.is_relaunch:
            options = options._replace(
                first_calls=dict([*self._first_calls.items()][-_MOST_CALLS:])
            )
        program, watcher = plan.program, None
        if options.script_name:
            options = options._replace(terms=self._terms(number, target, is_successor))
            program = [sys.executable, *plan.program]
        if self._server and plan.relaunches is not None:
            if (far := host_lists.far(target.hosts)) and not self._server.address.tcp:
                raise UsageError(
                    f"under --recover, processes on {far[0]} must reach this one by TCP. Give "
                    "`dpm run` --listen all"
                )
            program = [*entry_points.python_command("dpm._recovery.lifeline"), *plan.program]
            watcher = self._monitors[number] = Monitor(target.size)
            options = options._replace(supervisor=(self._server.address, number))
        environment = launcher.launch_environment(
            target.hosts, route, None, target.size, target.layout
        )
        environment |= options.as_environment()
        environment["DPM_LAUNCH"] = str(self._generation + is_successor)
        # mpi4py could take another MPI than the launcher's, in which each process is alone.
        if "MPI4PY_LIBMPI" not in environment:
            environment = launcher.with_settings(environment, {"MPI4PY_LIBMPI": _core.library()[0]})
        launcher.choose_listening(environment, (target.layout or {}) | target.hosts)
        if self._tolerates_faults:
            environment = launcher.with_settings(environment, monitor.SETTINGS)
            route = route._replace(flags=[*monitor.FAULT_TOLERANCE, *route.flags])
        is_near, scratch = not host_lists.far(target.hosts), None
        if watcher and is_near and route.launcher != "srun":
            environment, scratch = launcher.with_own_segments(environment)
        is_followed = not (is_near or watcher)
        wrap = finishing.followed if is_followed else list
        start = launcher.prepare(target.size, program, environment, route, target.layout, wrap)
        launch = Launch(number, target, start, not is_successor, watcher, scratch)
        launch.owed_finishes = target.size * is_followed
        return launch

    def _heed_signals(self) -> None:
        if self._heard:
            raise _Stopped

    def _await_hosts(self, target: Target) -> Target:
        if self._plan.source and self._queues:
            return sizing.await_hosts(self._plan.source, target.size, self._heed_signals)
        return target

    def run(self) -> int:
        plan = self._plan
        if (target := self._await_hosts(plan.target)).size < plan.target.size:
            say(f"starting with {target.size} of {plan.target.size}; the rest join within dpm.run")
        first = self._start(target)

        def start_successor(target: Target) -> Launch:
            standing = handovers.standing
            return self._start(target, True, standing.protection if standing else None)

        handovers: Handovers[Launch]
        handovers = Handovers(self._post, first, start_successor, plan.source, say)
        self._undo.callback(self._end_all, handovers)
        wanted, most, relaunches = plan.target.size, plan.relaunches or 0, 0
        while True:
            if handovers.current.target.size < wanted:
                handovers.ask(Request(handovers.current.number, wanted))
            last = self._follow(handovers)
            if (watcher := last.monitor) is None:
                status = last.wait() or handovers.exit_status or self._check_finish(last, handovers)
                return 128 + signal.SIGINT if status and self._signal == signal.SIGINT else status
            if watcher.is_finished and not last.was_killed:  # or the last output may be lost
                return 0
            # Slurm takes a node by SIGTERM, at which a job saves and stops as if it had been asked.
            lost = plan.source.find_lost() if plan.source and not self._signal else []
            # Without their launcher, processes fail in all sorts of ways.
            is_own = watcher.setback is None and not last.was_killed
            has_failed = watcher.failure is not None and is_own
            if self._signal or (has_failed and not (lost and watcher.failure == STOPPED_STATUS)):
                return watcher.failure or 128 + (self._signal or 0)
            reason = watcher.setback or f"the launcher ended with status {last.wait()}"
            reason = f"Slurm has taken {', '.join(lost)}" if lost else reason
            relaunches = 1 if self._take_progress() else relaunches + 1
            if relaunches > most:
                last_ones = f"{most} relaunches have" if most > 1 else "relaunch has"
                why = f", since the last {last_ones} saved no progress" * (most > 0)
                say(f"{reason}; giving up{why}")
                return 1
            say(f"{reason}; launching again ({relaunches} of {most})")
            target, wanted = self._without_lost_hosts(handovers), last.target.size
            self._generation += 1
            registry.forget_job(self._job)
            protection = self._protection if self._saved else None  # or all is written again
            handovers.replace(self._start(self._await_hosts(target), protection=protection))

    def _check_finish(self, last: Launch, handovers: Handovers[Launch]) -> int:
        """Return the status of a job whose launcher has exited with 0."""
        if (missing := last.owed_finishes - handovers.finishes[last.number]) <= 0:
            return 0
        say(
            f"{missing} of the launch's {last.target.size} processes did not finish the script. A "
            "host was lost, or could not start it. Each needs the working directory, "
            f"{_core.working_directory()}"
        )
        return 1

    def _note_news(self) -> None:
        for watcher in self._monitors.values():
            self._protection = watcher.protection or self._protection
            self._first_calls |= {
                run: it for run, it in watcher.calls.copy().items() if run not in self._first_calls
            }
            for run, place in watcher.saved.copy().items():
                if place > self._saved.get(run, []):
                    self._saved[run], self._has_advanced = place, True

    def _take_progress(self) -> bool:
        """Whether some run's checkpoint has got further than ever, since the last call."""
        self._note_news()
        has_advanced, self._has_advanced = self._has_advanced, False
        return has_advanced

    def _follow(self, handovers: Handovers[Launch]) -> Launch:
        """Return the launch with which the job has ended, once no other is left."""
        while not handovers.current.has_ended() or handovers.is_busy:
            current = handovers.current
            while self._heard:
                number = self._heard.popleft()
                is_first, self._signal = self._signal is None, self._signal or number
                handovers.call_off(f"the job has had {signal.Signals(number).name}")
                standing = handovers.standing
                saves = is_first and standing and standing.inbox and standing.saves
                current.signal(current.save_order if saves and number == signal.SIGINT else number)
            handovers.turn(_TURN_SECONDS)
            self._generation += handovers.current is not current
            self._note_news()
            living = {launch.number for launch in handovers.launches()}
            self._monitors = {n: it for n, it in self._monitors.items() if n in living}
        self._post.refresh()
        handovers.turn(0)  # its last words
        handovers.call_off("the job has ended")
        return handovers.current

    def _end_all(self, handovers: Handovers[Launch]) -> None:
        for launch in handovers.launches():
            launch.end()
        for launch in handovers.launches():
            launch.wait()

    def _without_lost_hosts(self, handovers: Handovers[Launch]) -> Target:
        """After a death, keep to the hosts that the job was using and that still answer."""
        handovers.turn(_LAST_WORDS_SECONDS)
        last, standing, route = handovers.current.target, handovers.standing, self._route()
        hosts: Hosts = standing.hosts if standing and last.hosts else last.hosts
        names = host_lists.far(hosts)
        with ThreadPoolExecutor(_PROBES) as threads:
            answered = list(threads.map(lambda name: answers(name, route), names))
        self._heed_signals()
        silent = [name for name, ok in zip(names, answered, strict=True) if not ok]
        left = {name: slots for name, slots in hosts.items() if name not in silent}
        if self._plan.source and self._queues:
            self._plan.source.retire(silent)
        if silent and left:
            say(f"{', '.join(silent)} no longer answers; going on with {', '.join(left)}")
        return Target(last.size, left or last.hosts)
