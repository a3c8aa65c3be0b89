"""The launches of one ``dpm run``, and where each goes."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from dpm._base import early_warning, host_lists, run_options, time_limits
from dpm._base.host_lists import Hosts
from dpm._base.stderr import say
from dpm._checkpoint.saver import STOPPED_STATUS
from dpm._control import next_launch
from dpm._launch import launcher, reaper

_REPORT_SECONDS = 3.0  # beyond the grace, for stuck ranks to say where they are
_PROBES = 16  # at a time


def _answers(name: str) -> bool:
    """Whether the launcher can run this interpreter there."""
    environment = launcher.launch_environment({name: 1})
    command = launcher.launch_command(1, [sys.executable, "-c", ""], environment)
    quiet = subprocess.DEVNULL
    with subprocess.Popen(
        launcher.kept(command), env=environment, stdin=quiet, stdout=quiet, stderr=quiet
    ) as probe:
        try:
            return probe.wait(time_limits.grace_seconds() * 2) == 0
        except subprocess.TimeoutExpired:
            probe.terminate()
            return False


@contextlib.contextmanager
def _stopping_if_warned() -> Iterator[None]:
    """Between two launches, a scheduler's warning finds nothing more to save."""

    def stop(*_: object) -> None:
        say("stopped between two launches, as asked")
        sys.exit(STOPPED_STATUS)

    with contextlib.ExitStack() as undo:
        for number in signal.SIGUSR1, signal.SIGTERM:
            undo.callback(signal.signal, number, signal.signal(number, stop))
        yield


def _silent_hosts(hosts: Hosts) -> list[str]:
    names = host_lists.far(hosts)
    with _stopping_if_warned(), ThreadPoolExecutor(_PROBES) as threads:
        answers = threads.map(_answers, names)
        return [name for name, ok in zip(names, answers, strict=True) if not ok]


class Launches:
    def __init__(self, count: int, hosts: Hosts, options: run_options.RunOptions) -> None:
        self.count, self._hosts = count, hosts
        self._is_called_off = False  # by a signal
        self._plan_file = next_launch.make_file() if options.script_name else ""
        self.options = options._replace(word=self._plan_file)

    @property
    def spans_hosts(self) -> bool:
        return bool(host_lists.far(self._hosts))

    def close(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._plan_file)

    def launch(
        self,
        program: list[str],
        flags: Sequence[str] = (),
        settings: Mapping[str, str] | None = None,
        is_over: Callable[[], bool] = lambda: False,
    ) -> reaper.Ending:
        """Run a program on this process's streams, with this process as its reaper."""
        environment = launcher.launch_environment(self._hosts) | self.options.as_environment()
        environment = launcher.with_settings(environment, settings or {})
        first, listen = next(iter(self._hosts), None), environment.get("DPM_LISTEN", "")
        if first in host_lists.far(self._hosts) and listen.partition(":")[0] not in ("", "0.0.0.0"):
            # The owner will listen, and it is on the first host.
            environment["DPM_LISTEN"] = first + "".join(listen.partition(":")[1:])
        command = launcher.launch_command(
            self.count, launcher.as_typed(program), environment, flags
        )
        patience = time_limits.grace_seconds() + _REPORT_SECONDS
        has_near_ranks = not self._hosts or first not in host_lists.far(self._hosts)
        ending = reaper.keep(
            command, environment, patience, is_over, early_warning.pending, has_near_ranks
        )
        self._is_called_off = ending.signal is not None
        return ending

    def prepare_relaunch(self) -> bool:
        """After a job has saved and stopped, return whether it did so to be launched again."""
        plan = next_launch.take(self._plan_file)
        if plan is None or plan.wanted is None or self._is_called_off:
            return False
        self._hosts, self.count = plan.wanted
        if silent := _silent_hosts(self._hosts):
            say(f"cannot start a process on {', '.join(silent)}")
            self._hosts, self.count = plan.hosts, plan.size
        self.options = self.options._replace(resume=(plan.checkpoint, self.count))
        where = host_lists.spell(self._hosts)
        say(f"launching again with {self.count} on {where}, from the checkpoint")
        return True

    def drop_lost_hosts(self) -> None:
        """After a death, keep to the hosts that the job was using and that still answer."""
        plan = next_launch.take(self._plan_file)
        hosts = plan.hosts if plan else self._hosts
        silent = _silent_hosts(hosts)
        if left := {name: slots for name, slots in hosts.items() if name not in silent}:
            self._hosts = left
        if silent and left:
            say(f"{', '.join(silent)} no longer answers; going on with {', '.join(left)}")
