"""This process's side of its tunnel, which encrypts its TCP connections. See tunnel_process.py."""

import json
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence

from dpm._base.errors import Error, WrongKey

_SCRIPT = os.path.join(os.path.dirname(__file__), "tunnel_process.py")
_SECURED, _OTHER_KEY = b"+", b"-"

_orders: socket.socket | None = None  # which forks share
_lock = threading.RLock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def start() -> socket.socket:
    """Start the tunnel unless it runs. That takes about 0.1 s."""
    global _orders
    with _lock:
        if _orders is None:
            own, its = socket.socketpair(type=socket.SOCK_SEQPACKET)
            own.setblocking(True)  # whatever the script's default timeout
            its.setblocking(True)
            with its:
                started = subprocess.run(
                    [sys.executable, _SCRIPT],
                    stdin=its.fileno(),
                    capture_output=True,
                    errors="replace",
                    start_new_session=True,
                )
            if started.returncode:
                own.close()
                cause = started.stderr.strip().rpartition("\n")[2]
                raise Error(f"the process that encrypts dpm's connections did not start: {cause}")
            _orders = own
        return _orders


def release() -> None:
    """Let the tunnel end with its last connection. Any later one gets another."""
    global _orders
    with _lock:
        if _orders:
            _orders.close()
        _orders = None


def _order(descriptor: int, order: Sequence[object], passed: Sequence[int]) -> None:
    text = json.dumps([os.fstat(descriptor).st_ino, *order]).encode()
    with _lock:
        try:
            socket.send_fds(start(), [text], passed, socket.MSG_NOSIGNAL)
        except ConnectionError:  # it has been killed
            release()
            socket.send_fds(start(), [text], passed, socket.MSG_NOSIGNAL)


def wrap(tcp: socket.socket, key: str, is_server: bool) -> socket.socket:
    """Return a Unix socket in place of that one. ``await_handshake`` must follow."""
    with tcp:
        own, its = socket.socketpair()
        with its:
            _order(own.fileno(), [key, is_server], [tcp.fileno(), its.fileno()])
    return own


def await_handshake(sock: socket.socket) -> None:
    if (news := sock.recv(1)) != _SECURED:
        raise WrongKey if news == _OTHER_KEY else EOFError


def expect_answers(descriptor: int, seconds: float) -> None:
    """Have a connection fail once its other host, if it has one, has been silent that long."""
    with _lock:
        if _orders:
            _order(descriptor, [seconds], [])
