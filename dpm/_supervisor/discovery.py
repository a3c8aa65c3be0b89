"""``dpm run --discover``: hosts from a command that prints a hostfile."""

import os
import select
import subprocess
import threading
import time

from dpm._base import host_lists
from dpm._base.host_lists import Hosts
from dpm._base.stderr import say
from dpm._supervisor import user_commands
from dpm._supervisor.host_source import HostSource
from dpm._supervisor.reaper_start import wrap_in_reaper

_REST_SECONDS = 3.0  # between two runs of the command
_LIMIT_SECONDS = 30.0  # for one run
_LOOK_SECONDS = 0.1
_MOST_BYTES = 2**24


class Discovery(HostSource):
    """Has the hosts of the command's latest run that gave any."""

    is_followed = True

    def __init__(self, command: str) -> None:
        self._command, self._words = command, user_commands.split(command, "--discover")
        if not self._words:
            raise ValueError(
                "--discover needs a command that prints a hostfile, such as 'cat hosts'"
            )
        self._closed, self._wake = threading.Event(), threading.Event()
        self._looked_at = self._looking_since = time.monotonic()
        self._remarks: set[str] = set()
        try:
            self._hosts = self._look()
        except ValueError as error:
            raise ValueError(f"--discover gives no hosts: {error}") from None
        self._thread = threading.Thread(target=self._follow, name="dpm discovery", daemon=True)
        self._thread.start()

    def hosts(self) -> Hosts:
        return dict(self._hosts)

    def has_looked_since(self, moment: float) -> bool:
        if self._looking_since < moment:
            self._wake.set()
        return self._looked_at >= moment

    def close(self) -> None:
        self._closed.set()
        self._wake.set()
        self._thread.join()

    def _follow(self) -> None:
        is_failing = False  # the cause is no key: it may hold the time of day
        while True:
            self._wake.wait(_REST_SECONDS)
            self._looking_since = time.monotonic()
            self._wake.clear()
            if self._closed.is_set():
                return
            try:
                self._hosts, is_failing = self._look(), False
            except ValueError as error:
                if not is_failing and not self._closed.is_set():
                    say(f"the job keeps its hosts until --discover gives some again: {error}")
                is_failing = True
            self._looked_at = self._looking_since

    def _remark(self, text: str) -> None:
        if text not in self._remarks:
            self._remarks.add(text)
            say(text)

    def _look(self) -> Hosts:
        program = self._words[0]
        user_commands.require_program(program, f". If it is a hostfile, write 'cat {program}'")
        try:
            status, output, complaints = self._run()
        except OSError as error:
            raise ValueError(f"`{self._command}` could not be run: {error}") from None
        if status:
            last = complaints.decode(errors="replace").strip().splitlines()[-1:]
            cause = "".join(f": {line:.300}" for line in last)
            raise ValueError(f"`{self._command}` ended with status {status}{cause}")
        return host_lists.read_bytes(output, f"the output of `{self._command}`", self._remark)

    def _run(self) -> tuple[int, bytes, bytes]:
        """Return the status and both outputs. The reaper ends all that the command has started."""
        deadline = time.monotonic() + _LIMIT_SECONDS
        with subprocess.Popen(
            wrap_in_reaper(self._words),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the job
        ) as reaper:
            assert reaper.stdout and reaper.stderr
            read = {pipe.fileno(): bytearray() for pipe in (reaper.stdout, reaper.stderr)}
            try:
                self._read_to_end(read, deadline)
            except BaseException:
                reaper.terminate()
                raise
            output, complaints = map(bytes, read.values())
            return reaper.wait(), output, complaints

    def _read_to_end(self, read: dict[int, bytearray], deadline: float) -> None:
        pipes, poller = list(read), select.poll()
        for pipe in pipes:
            poller.register(pipe, select.POLLIN)
        while pipes:
            if time.monotonic() > deadline or self._closed.is_set():
                raise ValueError(f"`{self._command}` did not end within {_LIMIT_SECONDS:g} s")
            for pipe, _ in poller.poll(_LOOK_SECONDS * 1e3):
                read[pipe] += (more := os.read(pipe, 2**16))
                if not more:
                    pipes.remove(pipe)
                    poller.unregister(pipe)
                if len(read[pipe]) > _MOST_BYTES:
                    raise ValueError(f"`{self._command}` printed over {_MOST_BYTES >> 20} MiB")
