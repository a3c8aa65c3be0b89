"""Control connections: a Unix socket in a private directory, and between hosts TLS over TCP.

Both ends prove that they know the key, by the standard library's HMAC challenge, before anything
else is read. A connection then opens with one JSON request.
"""

from __future__ import annotations

import contextlib
import json
import os
import random
import resource
import secrets
import shutil
import socket
import struct
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any, NamedTuple

from dpm._base import networks, request_forms, tunnel
from dpm._base.errors import Error, Timeout, UsageError
from dpm._base.networks import Endpoint
from dpm._base.run_options import RUN_OPTIONS

Request = dict[str, Any]

_HANDSHAKE_SECONDS, _RETRY_SECONDS = 10.0, 0.5
_CROWD_SECONDS = 60.0  # for which a client comes again to a server that hangs up
_MOST_STRANGERS = 64  # connections that have yet to authenticate
_STRANGER_SECONDS = 0.5  # after which the oldest gives way to another
_REQUEST_BYTES = 1 << 22
_LONGEST_FOLDER = 80  # a socket's path holds 108 bytes
_FOLDER_PREFIX, _SOCKET_NAME = "dpm-", "control"


class Address(NamedTuple):
    host: str
    path: str  # of the Unix socket
    tcp: Sequence[Any] | None  # the fields of an Endpoint
    key: str


def _set_deadline(sock: socket.socket, seconds: float) -> None:
    """A Connection reads the descriptor itself, so Python's timeouts do not apply."""
    span = struct.pack("ll", int(seconds), int(seconds % 1 * 1e6))
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        sock.setsockopt(socket.SOL_SOCKET, option, span)


def _as_connection(sock: socket.socket, is_tunnelled: bool) -> Connection[Any, Any]:
    sock.setblocking(True)
    _set_deadline(sock, _HANDSHAKE_SECONDS)
    if is_tunnelled:
        tunnel.await_handshake(sock)
    return Connection(os.dup(sock.fileno()))


def expect_answers(connection: Connection[Any, Any], seconds: float) -> None:
    """Have a connection fail once its other host has been silent that long."""
    tunnel.expect_answers(connection.fileno(), seconds)


def hang_up(connection: Connection[Any, Any]) -> None:
    """End a connection that another thread may be reading, and will close."""
    with contextlib.suppress(OSError), socket.socket(fileno=os.dup(connection.fileno())) as sock:
        sock.shutdown(socket.SHUT_RDWR)


def send_json(connection: Connection[Any, Any], value: Any) -> None:
    connection.send_bytes(json.dumps(value).encode())


def remove_socket(path: str) -> None:
    folder, name = os.path.split(path)
    if name == _SOCKET_NAME and os.path.basename(folder).startswith(_FOLDER_PREFIX):
        with contextlib.suppress(OSError):
            os.unlink(path)
        with contextlib.suppress(OSError):
            os.rmdir(folder)


def _dial(address: Address) -> tuple[socket.socket, bool]:
    """Return a socket, and whether it leads through the tunnel."""
    if address.host == socket.gethostname():
        sock = socket.socket(socket.AF_UNIX)
        try:
            sock.settimeout(_HANDSHAKE_SECONDS)
            sock.connect(address.path)
            return sock, False
        except OSError:  # a batch job may have a /tmp of its own
            sock.close()
            if address.tcp is None:
                raise
    if address.tcp is None:
        raise UsageError(
            f"the job is on {address.host} and does not listen to other hosts. Run this command "
            "there, or start the job with DPM_LISTEN=all"
        )
    tunnel.start()  # first, since the server has little patience with a silent client
    tcp = networks.dial(Endpoint(*address.tcp), _HANDSHAKE_SECONDS)
    return tunnel.wrap(tcp, address.key, is_server=False), True


def _open(address: Address, request: Request) -> Connection[Any, Any]:
    """A server that many reach at once hangs up on some, who then come again."""
    key, deadline = bytes.fromhex(address.key), time.monotonic() + _CROWD_SECONDS
    while True:
        sock, is_tunnelled = _dial(address)
        with sock, contextlib.ExitStack() as undo:
            try:
                connection = undo.enter_context(_as_connection(sock, is_tunnelled))
                answer_challenge(connection, key)
                deliver_challenge(connection, key)
                send_json(connection, request)
                _set_deadline(sock, 0)
                undo.pop_all()
                return connection
            except (EOFError, ConnectionError):
                if time.monotonic() > deadline:
                    raise
        time.sleep(random.SystemRandom().uniform(0, _RETRY_SECONDS))


def connect(address: Address, request: Request) -> Connection[Any, Any]:
    """Authenticate both ways, and send the request."""
    try:
        return _open(address, request)
    except (BlockingIOError, TimeoutError):
        raise Timeout(
            f"the job did not answer within {_HANDSHAKE_SECONDS:g} s. It may be suspended, or in "
            "a long call that holds Python's global lock"
        ) from None
    except (AuthenticationError, AssertionError):
        raise Error("the job refused the key: its entry belongs to another job") from None
    except (OSError, EOFError) as error:
        raise Error(
            f"cannot reach the job on {address.host}: {str(error) or 'it hung up'}"
        ) from None


def allow_most_open_files() -> None:
    """For a process of dpm's own that holds a connection to each of many others."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def require_reach(far_hosts: list[str]) -> None:
    if far_hosts and not networks.chosen(spans_hosts=True):
        raise UsageError(
            f"processes on {far_hosts[0]} must reach this one by TCP, which DPM_LISTEN has turned "
            "off. Unset it"
        )


def _place_for_sockets() -> str:
    """Under ``dpm run`` it is the supervisor's folder, which goes with all that the dead left."""
    terms = RUN_OPTIONS.terms
    folder = os.path.dirname(Address(*terms[0]).path) if terms else ""
    if not os.path.isdir(folder):  # as on another host
        folder = tempfile.gettempdir()
    return folder if len(folder) < _LONGEST_FOLDER else "/tmp"


class Server:
    """Calls ``serve(connection, request)`` in a thread for each sound request with the key."""

    def __init__(
        self, serve: Callable[[Connection[Any, Any], Request], None], where: str | None
    ) -> None:
        """``where`` is the address for TCP, if any."""
        self._serve = serve
        self._strangers: dict[socket.socket, float] = {}  # each with the time at which it came
        self._greeted = threading.Condition()
        self._closing, self._listeners = threading.Event(), list[socket.socket]()
        listener, tcp = networks.listen(where) if where else (None, None)
        folder = tempfile.mkdtemp(prefix=_FOLDER_PREFIX, dir=_place_for_sockets())
        path = os.path.join(folder, _SOCKET_NAME)
        near = socket.create_server(path, family=socket.AF_UNIX, backlog=networks.BACKLOG)
        self.address = Address(socket.gethostname(), path, tcp, secrets.token_hex(32))
        for each in filter(None, (listener, near)):
            self._start_accepting(each)

    def listen(self, where: str) -> None:
        """Take TCP connections too, from now on."""
        listener, tcp = networks.listen(where)
        self.address = self.address._replace(tcp=tcp)
        self._start_accepting(listener)

    def _start_accepting(self, listener: socket.socket) -> None:
        self._listeners.append(listener)
        listener.setblocking(True)  # whatever the script's default timeout
        threading.Thread(
            target=self._accept, args=[listener], name="dpm control", daemon=True
        ).start()

    def _accept(self, listener: socket.socket) -> None:
        while not self._closing.is_set():
            try:
                self._admit(listener.accept()[0])
            except (OSError, RuntimeError, Error):  # closing, or out of descriptors or threads
                self._closing.wait(0.05)
        listener.close()

    def _make_room(self) -> None:
        with self._greeted:
            while len(self._strangers) >= _MOST_STRANGERS:
                oldest, since = next(iter(self._strangers.items()))
                if (left := since + _STRANGER_SECONDS - time.monotonic()) > 0:
                    self._greeted.wait(left)
                    continue
                del self._strangers[oldest]
                with contextlib.suppress(OSError):
                    oldest.shutdown(socket.SHUT_RDWR)

    def _admit(self, sock: socket.socket) -> None:
        self._make_room()
        if is_tunnelled := sock.family != socket.AF_UNIX:
            sock = tunnel.wrap(sock, self.address.key, is_server=True)
        with self._greeted:
            self._strangers[sock] = time.monotonic()
        arguments = sock, is_tunnelled
        threading.Thread(target=self._greet, args=arguments, name="dpm client", daemon=True).start()

    def _greet(self, sock: socket.socket, is_tunnelled: bool) -> None:
        key = bytes.fromhex(self.address.key)
        # Whatever a client does wrong ends its own connection, and nothing else.
        with contextlib.suppress(Exception):
            with sock:
                try:
                    connection = _as_connection(sock, is_tunnelled)
                    deliver_challenge(connection, key)
                finally:  # before the client can take itself for connected
                    with self._greeted:
                        self._strangers.pop(sock, None)
                        self._greeted.notify()
                answer_challenge(connection, key)
                request = json.loads(connection.recv_bytes(_REQUEST_BYTES))
                _set_deadline(sock, 0)
            if not isinstance(request, dict):
                connection.close()
            elif problem := request_forms.find_problem(request):
                with connection:
                    send_json(connection, {"error": problem})
            else:
                self._serve(connection, request)

    def close(self) -> None:
        self._closing.set()
        for listener in self._listeners:
            with contextlib.suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)  # wakes the thread
        shutil.rmtree(os.path.dirname(self.address.path), ignore_errors=True)
        if self.address.tcp:
            tunnel.release()
