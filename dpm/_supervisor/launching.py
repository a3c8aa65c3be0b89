"""What ``dpm run`` does for any program: it hears signals, gets hosts, and counts relaunches."""

from __future__ import annotations

import collections
import contextlib
import signal
from collections.abc import Callable, Iterator

from dpm import _core
from dpm._base import host_lists
from dpm._base.errors import STOPPED_STATUS
from dpm._base.host_lists import Hosts
from dpm._base.stderr import say
from dpm._supervisor import launcher, reaper, sizing
from dpm._supervisor.host_source import HostSource
from dpm._supervisor.launch import answers
from dpm._supervisor.sizing import Target

_PROBES = 16  # at a time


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
        heard.extend(filter(_core.is_warned_by, [signal.SIGUSR1]))
        yield heard


class Site:
    """Where a job's launches go, and the signals that have come and are not yet dealt with."""

    def __init__(
        self, route: launcher.Route, source: HostSource | None, signals: collections.deque[int]
    ) -> None:
        self._route, self.source, self.signals = route, source, signals
        self.queues = source is not None and not source.is_followed

    def route(self) -> launcher.Route:
        return self._route._replace(
            slurm_jobs=dict(self.source.slurm_jobs()) if self.source else {}
        )

    def heed_signals(self) -> None:
        """Call it only while no launch is running."""
        if self.signals:
            raise _Stopped

    def await_hosts(self, target: Target) -> Target:
        if self.source and self.queues:
            return sizing.await_hosts(self.source, target.size, self.heed_signals)
        return target

    def without_silent_hosts(self, last: Target, hosts: Hosts) -> Target:
        """Return where to launch again, of the ``hosts`` that the last launch was still using."""
        from concurrent.futures import ThreadPoolExecutor

        names, route = host_lists.far(hosts), self.route()
        with ThreadPoolExecutor(_PROBES) as threads:
            answered = list(threads.map(lambda name: answers(name, route), names))
        self.heed_signals()
        silent = [name for name, ok in zip(names, answered, strict=True) if not ok]
        left = {name: slots for name, slots in hosts.items() if name not in silent}
        if self.source and self.queues:
            self.source.retire(silent)
        if silent and left:
            say(f"{', '.join(silent)} no longer answers; going on with {', '.join(left)}")
        return Target(last.size, left or last.hosts)


class Relaunches:
    """Counts those in a row that have saved no progress."""

    def __init__(self, most: int) -> None:
        self._most, self._count = most, 0

    def grant(self, reason: str, has_advanced: bool) -> bool:
        """Say whether the job is launched again, and return that."""
        most, self._count = self._most, 1 if has_advanced else self._count + 1
        if self._count <= most:
            say(f"{reason}; launching again ({self._count} of {most})")
            return True
        last_ones = f"{most} relaunches have" if most > 1 else "relaunch has"
        why = f", since the last {last_ones} saved no progress" if most else ""
        say(f"{reason}; giving up{why}")
        return False


def status_after_save(number: int | None) -> int:
    """Return the exit status of a job that has stopped in good order, at that signal if any."""
    return 128 + number if number in (signal.SIGINT, signal.SIGHUP) else STOPPED_STATUS


def supervise(
    route: launcher.Route,
    source: HostSource | None,
    run: Callable[[Site, contextlib.ExitStack], int],
) -> int:
    """Return the exit status that ``run`` gives. It may add to what is undone at the end."""
    with contextlib.ExitStack() as undo:
        signals = undo.enter_context(_noting_signals())
        if source:
            undo.callback(source.close)
        try:
            return run(Site(route, source, signals), undo)
        except _Stopped:
            if (status := status_after_save(signals[0])) == STOPPED_STATUS:
                say("stopped between two launches, as asked")
            return status
