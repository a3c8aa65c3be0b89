"""The launches of one ``dpm run``: where they go, and the job's word on where the next should.

That word is a file beside the names of jobs, which the owner writes and ``dpm run`` reads.
"""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from . import _hosts, _keeper, _launch, _settings
from ._control import registry
from ._hosts import Hosts

_REPORT_SECONDS = 3.0  # beyond the grace, for stuck ranks to say where they are
_PROBES = 16  # at a time


def say(text: str) -> None:
    with contextlib.suppress(OSError):
        print(f"dpm: {text}", file=sys.stderr, flush=True)


def leave_word(path: str, hosts: Hosts, resume: tuple[str, int] | None = None) -> None:
    """In the owner. ``resume`` asks for a relaunch, from that checkpoint at that size."""
    with contextlib.suppress(FileNotFoundError), open(path, "r+") as word:
        word.truncate()
        json.dump([hosts, resume], word)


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


def _silent(hosts: Hosts) -> list[str]:
    names = _hosts.far(hosts)
    with ThreadPoolExecutor(_PROBES) as threads:
        return [
            name for name, ok in zip(names, threads.map(_answers, names), strict=True) if not ok
        ]


class Course:
    def __init__(self, count: int, hosts: Hosts, options: _launch.RunOptions) -> None:
        self.count, self._hosts = count, hosts
        self._word = registry.folder() / f"{secrets.token_hex(8)}.next"
        self._word.touch(0o600)
        self.options = options._replace(word=str(self._word))

    def close(self) -> None:
        self._word.unlink(missing_ok=True)

    def launch(
        self,
        program: list[str],
        flags: Sequence[str] = (),
        settings: Mapping[str, str] | None = None,
        is_over: Callable[[], bool] = lambda: False,
    ) -> _keeper.Ending:
        """Run a program on this process's streams, with this process as its keeper."""
        environment = _launch.launch_environment(self._hosts) | self.options.as_environment()
        environment |= settings or {}
        first, listen = next(iter(self._hosts), None), environment.get("DPM_LISTEN", "")
        if first in _hosts.far(self._hosts) and listen.partition(":")[0] not in ("", "0.0.0.0"):
            environment["DPM_LISTEN"] = (
                f"{first}{''.join(listen.partition(':')[1:])}"  # the owner's
            )
        command = _launch.launch_command(self.count, program, environment, flags)
        return _keeper.keep(
            command, environment, _settings.grace_seconds() + _REPORT_SECONDS, is_over
        )

    def _take_word(self) -> tuple[Hosts, tuple[str, int] | None]:
        try:
            hosts, resume = json.loads(self._word.read_text())
            os.truncate(self._word, 0)
        except (OSError, ValueError):
            return self._hosts, None
        return hosts, resume

    def follow_word(self) -> bool:
        """After a job has saved and stopped, return whether it did so to be launched again."""
        hosts, resume = self._take_word()
        if resume is None:
            return False
        if silent := _silent(hosts):
            say(f"cannot start a process on {', '.join(silent)}; launching again as before")
            return True
        self.count, self._hosts = resume[1], hosts
        self.options = self.options._replace(resume=resume)
        say(f"launching again with {self.count} on {_hosts.spell(hosts)}, from the checkpoint")
        return True

    def drop_lost_hosts(self) -> None:
        """After a death, keep to the hosts that the job was using and that still answer."""
        hosts, resume = self._take_word()
        hosts = self._hosts if resume else hosts
        silent = _silent(hosts)
        if left := {name: slots for name, slots in hosts.items() if name not in silent}:
            self._hosts = left
        if silent and left:
            say(f"{', '.join(silent)} no longer answers; going on with {', '.join(left)}")
