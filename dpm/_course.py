"""The launches of one ``dpm run``, and where each goes."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from . import _early_warning, _hosts, _keeper, _launch, _settings
from ._checkpoint.saver import STOPPED_STATUS
from ._control import word
from ._hosts import Hosts

_REPORT_SECONDS = 3.0  # beyond the grace, for stuck ranks to say where they are
_PROBES = 16  # at a time


def say(text: str) -> None:
    with contextlib.suppress(OSError):
        print(f"dpm: {text}", file=sys.stderr, flush=True)


def _answers(name: str) -> bool:
    """Whether the launcher can run this interpreter there."""
    environment = _launch.launch_environment({name: 1})
    command = _launch.launch_command(1, [sys.executable, "-c", ""], environment)
    quiet = subprocess.DEVNULL
    with subprocess.Popen(
        _launch.kept(command), env=environment, stdin=quiet, stdout=quiet, stderr=quiet
    ) as probe:
        try:
            return probe.wait(_settings.grace_seconds() * 2) == 0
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


def _silent(hosts: Hosts) -> list[str]:
    names = _hosts.far(hosts)
    with _stopping_if_warned(), ThreadPoolExecutor(_PROBES) as threads:
        return [
            name for name, ok in zip(names, threads.map(_answers, names), strict=True) if not ok
        ]


class Course:
    def __init__(self, count: int, hosts: Hosts, options: _launch.RunOptions) -> None:
        self.count, self._hosts = count, hosts
        self._is_called_off = False  # by a signal
        self._word = word.make_file() if options.script_name else ""
        self.options = options._replace(word=self._word)

    @property
    def spans_hosts(self) -> bool:
        return bool(_hosts.far(self._hosts))

    def close(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._word)

    def launch(
        self,
        program: list[str],
        flags: Sequence[str] = (),
        settings: Mapping[str, str] | None = None,
        is_over: Callable[[], bool] = lambda: False,
    ) -> _keeper.Ending:
        """Run a program on this process's streams, with this process as its keeper."""
        environment = _launch.launch_environment(self._hosts) | self.options.as_environment()
        environment = _launch.with_settings(environment, settings or {})
        first, listen = next(iter(self._hosts), None), environment.get("DPM_LISTEN", "")
        if first in _hosts.far(self._hosts) and listen.partition(":")[0] not in ("", "0.0.0.0"):
            environment["DPM_LISTEN"] = (
                f"{first}{''.join(listen.partition(':')[1:])}"  # the owner's
            )
        command = _launch.launch_command(self.count, _launch.as_typed(program), environment, flags)
        patience = _settings.grace_seconds() + _REPORT_SECONDS
        has_near_ranks = not self._hosts or first not in _hosts.far(self._hosts)
        ending = _keeper.keep(
            command, environment, patience, is_over, _early_warning.pending, has_near_ranks
        )
        self._is_called_off = ending.signal is not None
        return ending

    def follow_word(self) -> bool:
        """After a job has saved and stopped, return whether it did so to be launched again."""
        said = word.take(self._word)
        if said is None or said.wanted is None or self._is_called_off:
            return False
        self._hosts, self.count = said.wanted
        if silent := _silent(self._hosts):
            say(f"cannot start a process on {', '.join(silent)}")
            self._hosts, self.count = said.hosts, said.size
        self.options = self.options._replace(resume=(said.checkpoint, self.count))
        say(
            f"launching again with {self.count} on {_hosts.spell(self._hosts)}, from the checkpoint"
        )
        return True

    def drop_lost_hosts(self) -> None:
        """After a death, keep to the hosts that the job was using and that still answer."""
        said = word.take(self._word)
        hosts = said.hosts if said else self._hosts
        silent = _silent(hosts)
        if left := {name: slots for name, slots in hosts.items() if name not in silent}:
            self._hosts = left
        if silent and left:
            say(f"{', '.join(silent)} no longer answers; going on with {', '.join(left)}")
