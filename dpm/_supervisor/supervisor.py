"""The supervisor: a name, one event loop, the links of its launches, and the shell's requests.

``job_supervisor.py`` adds what an elastic job needs, and an executor's manager what a farm needs.
"""

from __future__ import annotations

import abc
import contextlib
import queue
import socket
import threading
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from dpm._base import connections, request_forms
from dpm._base.connections import Request, send_json
from dpm._base.errors import Error
from dpm._base.host_lists import Hosts
from dpm._link.frames import Frame
from dpm._supervisor.events import Events
from dpm._supervisor.link_end import ConnectedEnd, LinkEnd
from dpm._supervisor.registration import Registration

Hear = Callable[[Any], object]  # gets any Waiting, and then the answer or an exception

_PARTING_SECONDS = 1.0  # for the last answers to leave this process


class Waiting(NamedTuple):
    text: str | None


class Resize(NamedTuple):
    size: int
    refit: int
    hosts: Hosts
    hear: Hear
    events: Any = None  # a cluster's queue for the output during the resize
    is_from_outside: bool = True  # or from the policy


class Supervisor(abc.ABC):
    """One thread makes the calls, but for ``serve``, ``attend`` and ``describe``."""

    REFUSALS: tuple[type[BaseException], ...] = Error, ValueError, TypeError  # of a request

    def __init__(self, listen: str | None) -> None:
        self._name: Registration | None = None
        self._clients = 0  # in the middle of a request
        self._answering = threading.Condition()
        self.events = Events()
        try:
            self.server = connections.Server(self.serve, listen)
        except BaseException:
            self.events.close()
            raise

    @abc.abstractmethod
    def describe(self, with_usage: bool) -> dict[str, Any]:
        """As ``dpm status --json`` does."""

    @abc.abstractmethod
    def resize(self, resize: Resize) -> None: ...

    @abc.abstractmethod
    def stop(self, hear: Hear) -> None: ...

    @abc.abstractmethod
    def hear(self, end: LinkEnd, frame: Frame) -> None: ...

    def hear_of_end(self, end: LinkEnd) -> None:  # noqa: B027 (most links end in silence)
        """That link brings no more."""

    def turn(self, seconds: float | None) -> None:
        """Wait that long for news, and do what has become due."""
        self.events.listen(seconds)
        self.events.run_posted()

    def close(self) -> None:
        self.server.close()
        self.events.close()
        with self._answering:
            self._answering.wait_for(lambda: self._clients == 0, _PARTING_SECONDS)

    # ---- The name ----

    def take_name(self, name: str, must_match: bool) -> str:
        self._name = Registration(name, self.server.address, must_match)
        return self._name.name

    def give_up_name(self, state: str | None, describe: Callable[[], dict[str, Any]]) -> None:
        """With a state, the last status stays readable."""
        name, self._name = self._name, None
        if name and state:
            name.leave_status(describe(), state)
        if name:
            name.close()

    def listen_for_other_hosts(self, where: str) -> None:
        self.server.listen(where)
        if self._name:
            self._name.move(self.server.address)

    # ---- Connections, each in a thread of its own ----

    def attend(self, end: ConnectedEnd) -> None:
        """Return once the link has ended."""
        for frame in end.read():
            self.events.post(self.hear, end, frame)
        self.events.post(self.hear_of_end, end)

    def serve(self, connection: Connection[Any, Any], request: Request) -> None:
        if request["ask"] == "link":
            self.attend(ConnectedEnd(request["launch"], connection))
            return
        with connection, self._counting_client():
            try:
                if request["ask"] == "status":
                    answer = self.describe(request.get("with_usage", False))
                else:
                    answer = self._change(connection, request)
            except self.REFUSALS as error:
                send_json(connection, {"error": str(error)})
            else:
                send_json(connection, {"answer": answer})

    @contextlib.contextmanager
    def _counting_client(self) -> Iterator[None]:
        with self._answering:
            self._clients += 1
        try:
            yield
        finally:
            with self._answering:
                self._clients -= 1
                self._answering.notify_all()

    def _change(self, connection: Connection[Any, Any], request: Request) -> dict[str, Any]:
        news = queue.SimpleQueue[Any]()
        if request["ask"] == "stop":
            self.events.ask(self.stop, news.put)
        else:
            self.events.ask(self.resize, Resize(*request_forms.read_resize(request), news.put))
        while isinstance(outcome := news.get(), Waiting):
            send_json(connection, {"waiting": outcome.text})
        if isinstance(outcome, BaseException):
            raise outcome
        return {**outcome._asdict(), "supervisor": socket.gethostname()}
