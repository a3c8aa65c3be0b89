"""One launch of a cluster: its launcher, and the connections of its processes."""

from __future__ import annotations

import codecs
import contextlib
import functools
import json
import os
import pickle
import select
import subprocess
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from dpm import _core
from dpm._base import entry_points
from dpm._base.connections import Request
from dpm._base.environment import for_new_job
from dpm._cluster.caller.output import Text
from dpm._cluster.messages import ROLES, VARIABLE, Bye, Entered
from dpm._handover.messages import Terms
from dpm._launch import launcher
from dpm._launch.sizing import Target

_STREAMS = ROLES[:2]
_READ_BYTES = 1 << 20
_LOG_BYTES = 4000  # the end of what the launcher has said


class LaunchSettings(NamedTuple):
    """The caller's as the cluster began, so that every launch is like the first."""

    reserve: int
    directory: str
    path: list[str]
    environment: dict[str, str]

    @classmethod
    def here(cls, reserve: int) -> LaunchSettings:
        return cls(reserve, os.getcwd(), list(sys.path), for_new_job())


class Readers:
    """The descriptors that the dispatcher's thread waits for, each with its handler."""

    def __init__(self) -> None:
        self._readers: dict[int, Callable[[], object]] = {}
        self._poller = select.poll()

    def watch(self, descriptor: int, read: Callable[[], object]) -> None:
        self._readers[descriptor] = read
        self._poller.register(descriptor, select.POLLIN)

    def unwatch(self, descriptor: int) -> None:
        if self._readers.pop(descriptor, None):
            self._poller.unregister(descriptor)

    def listen(self, timeout_seconds: float | None) -> bool:
        """Handle what has arrived, and return whether anything had."""
        ready = self._poller.poll(None if timeout_seconds is None else timeout_seconds * 1e3)
        for descriptor, _ in ready:
            if read := self._readers.get(descriptor):
                read()
        return bool(ready)


class Peer:
    """One process of the cluster, whether a member or parked."""

    def __init__(self, host: str, pid: int) -> None:
        self.host, self.pid = host, pid
        self.rank: int | None = None  # the latest that it has had
        self.connections: dict[str, Connection[Any, Any]] = {}
        self.poller = select.poll()
        self.has_said_bye = False
        decoder = codecs.getincrementaldecoder("utf-8")
        self.decoders = {stream: decoder("replace") for stream in _STREAMS}

    def send(self, role: str, pickled: bytes) -> None:
        with contextlib.suppress(OSError, KeyError):  # its death is noticed on reading
            self.connections[role].send_bytes(pickled)


class Processes:
    """For the dispatcher's thread alone. It calls ``hear`` for all that arrives from a peer."""

    def __init__(
        self,
        terms: Terms,
        generation: int,
        target: Target,
        route: launcher.Route,
        settings: LaunchSettings,
        readers: Readers,
        hear: Callable[[Processes, Peer, Any], None],
    ) -> None:
        self.terms, self.number, self.target = terms, terms.number, target
        self.dead: list[Peer] = []  # in the order of their going
        self._is_launcher_gone = False
        self._hear = hear
        self._peers: dict[tuple[str, int], Peer] = {}
        self._readers = readers
        self._log = b""

        reserve = min(settings.reserve, (terms.room or sys.maxsize) - target.size)
        environment = launcher.launch_environment(target.hosts, route, settings.environment) | {
            VARIABLE: json.dumps([terms, target.size, reserve, settings.path]),
            "DPM_LAUNCH": str(generation),
            "MPLBACKEND": "module://dpm._cluster.member.backend",
        }
        # The members wait for each other at the end of each command, and share cores with us.
        if _core.may_yield():
            environment = launcher.with_settings(environment, {"OMPI_MCA_mpi_yield_when_idle": "1"})
        program = entry_points.python_command("dpm._cluster.member.main")
        program.insert(program.index(sys.executable), "PYTHONUNBUFFERED=1")
        command = launcher.launch_command(
            target.size + reserve, program, environment, (), route, target.layout
        )
        self._reaper = subprocess.Popen(
            launcher.kept(command),
            cwd=settings.directory,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            start_new_session=True,  # an interrupt of the kernel is not for the launcher
        )
        assert self._reaper.stdout is not None
        self._pipe = self._reaper.stdout
        self._readers.watch(self._pipe.fileno(), self._read_log)

    @property
    def is_broken(self) -> bool:
        return bool(self.dead) or self._is_launcher_gone

    def peers(self) -> list[Peer]:
        return list(self._peers.values())

    def drain_messages(self) -> None:
        """Handle the messages that have arrived, however much output keeps coming."""
        for peer in self.peers():
            while self._read_peer(peer):
                pass

    def join(self, connection: Connection[Any, Any], request: Request) -> None:
        key = request["host"], request["pid"]
        peer = self._peers.setdefault(key, Peer(*key))
        peer.connections[request["role"]] = connection
        if len(peer.connections) == len(ROLES):
            for role in (*_STREAMS, "messages"):
                descriptor = peer.connections[role].fileno()
                peer.poller.register(descriptor, select.POLLIN)
                self._readers.watch(descriptor, functools.partial(self._read_peer, peer))

    def _read_log(self) -> None:
        if data := self._pipe.read(_READ_BYTES):
            self._log = (self._log + data)[-_LOG_BYTES:]
        else:
            self._is_launcher_gone = True
            self._readers.unwatch(self._pipe.fileno())

    def take_log(self) -> str:
        lines, self._log = self._log.decode(errors="replace").splitlines(), b""
        return "\n".join(line for line in lines if line.strip("- "))

    def _drop(self, peer: Peer, role: str) -> None:
        connection = peer.connections.pop(role)
        self._readers.unwatch(connection.fileno())
        with contextlib.suppress(KeyError):
            peer.poller.unregister(connection.fileno())
        connection.close()

    def _read_texts(self, peer: Peer) -> tuple[list[Text], bool]:
        """Return the output so far, and whether a message is waiting."""
        ready, texts = dict(peer.poller.poll(0)), []
        for stream in _STREAMS:
            if stream in peer.connections and peer.connections[stream].fileno() in ready:
                data = b""
                with contextlib.suppress(OSError):
                    data = os.read(peer.connections[stream].fileno(), _READ_BYTES)
                if not data:
                    self._drop(peer, stream)
                elif text := peer.decoders[stream].decode(data):
                    texts.append(Text(stream, text))
        if texts:
            ready = dict(peer.poller.poll(0))
        messages = peer.connections.get("messages")
        return texts, messages is not None and messages.fileno() in ready

    def _read_peer(self, peer: Peer) -> bool:
        """Output comes before the message that was sent after it, but after a new rank."""
        texts, has_message = self._read_texts(peer)
        messages = []
        if has_message:
            try:
                messages = pickle.loads(peer.connections["messages"].recv_bytes())
            except (EOFError, OSError):
                self._drop(peer, "messages")
                self._drop(peer, "signals")
                del self._peers[peer.host, peer.pid]
                self.dead += [peer] * (not peer.has_said_bye)
            if texts:
                texts += self._read_texts(peer)[0]
        for message in messages:
            if isinstance(message, Entered):
                peer.rank = message.rank
            peer.has_said_bye |= isinstance(message, Bye)
        for item in (*texts, *messages):
            self._hear(self, peer, item)
        return has_message

    def has_ended(self) -> bool:
        if self._is_launcher_gone:
            self.stop(0)
        return self._pipe.closed

    def end(self) -> None:
        self._reaper.terminate()

    def describe_end(self) -> str:
        return f"ended before it had the job\n{self.take_log()}".rstrip()

    def stop(self, patience_seconds: float) -> None:
        """Give the job that long to end by itself, then end it, and read the rest of its output."""
        if self._pipe.closed:
            return
        deadline = time.monotonic() + patience_seconds
        while not self._is_launcher_gone and time.monotonic() < deadline:
            self._readers.listen(0.05)
        self.end()
        while self._reaper.poll() is None and not self._is_launcher_gone:
            self._readers.listen(0.05)
        self._reaper.wait()
        self._drain()
        self._readers.unwatch(self._pipe.fileno())
        self._pipe.close()
        for peer in self._peers.values():
            for role in list(peer.connections):
                self._drop(peer, role)

    def _drain(self) -> None:
        """Another launch's output may never let up, so read only this one's."""
        log = select.poll()
        log.register(self._pipe, select.POLLIN)
        while not self._is_launcher_gone and log.poll(0):
            self._read_log()
        for peer in self.peers():
            while peer.poller.poll(0):
                self._read_peer(peer)
