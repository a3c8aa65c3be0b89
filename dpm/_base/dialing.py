"""The client's side of a control connection. See connections.py.

It speaks the protocol of ``multiprocessing.connection``, whose import would take longer than all
the rest of ``dpm ps``.
"""

import contextlib
import hmac
import json
import os
import socket
import struct
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from dpm._base.errors import Error, Timeout, UsageError, WrongKey

Request = dict[str, Any]

FOLDER_PREFIX, SOCKET_NAME = "dpm-", "control"
_HANDSHAKE_SECONDS, _RETRY_SECONDS = 10.0, 0.5
_CROWD_SECONDS = 60.0  # for which a client comes again to a server that hangs up
_CHALLENGE, _WELCOME = b"#CHALLENGE#", b"#WELCOME#"
_SHA256 = b"{sha256}"  # begins the nonce from Python 3.12 on. Before, the hash is MD5
_NONCE_BYTES, _HANDSHAKE_BYTES = 20, 256


class Address(NamedTuple):
    host: str
    path: str  # of the Unix socket
    tcp: Sequence[Any] | None  # the fields of an Endpoint
    key: str


def remove_socket(path: str) -> None:
    folder, name = os.path.split(path)
    if name == SOCKET_NAME and os.path.basename(folder).startswith(FOLDER_PREFIX):
        with contextlib.suppress(OSError):
            os.unlink(path)
        with contextlib.suppress(OSError):
            os.rmdir(folder)


def set_deadline(sock: socket.socket, seconds: float) -> None:
    """A Connection reads the descriptor itself, so Python's timeouts do not apply."""
    span = struct.pack("ll", int(seconds), int(seconds % 1 * 1e6))
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        sock.setsockopt(socket.SOL_SOCKET, option, span)


def begin_handshake(sock: socket.socket, is_tunnelled: bool) -> None:
    sock.setblocking(True)
    set_deadline(sock, _HANDSHAKE_SECONDS)
    if is_tunnelled:
        from dpm._base import tunnel

        tunnel.await_handshake(sock)


def _send(sock: socket.socket, message: bytes) -> None:
    sock.sendall(len(message).to_bytes(4, "big") + message)


def _read(sock: socket.socket, count: int) -> bytes:
    data = bytearray()
    while len(data) < count:
        if not (piece := sock.recv(count - len(data))):
            raise EOFError
        data += piece
    return bytes(data)


def receive(sock: socket.socket, most_bytes: int = 2**31 - 1) -> bytes:
    if (count := int.from_bytes(_read(sock, 4), "big")) > most_bytes:
        raise OSError("bad message length")
    return _read(sock, count)


def _authenticate(sock: socket.socket, key: bytes) -> None:
    """Answer the server's challenge, and then set it one of the same kind."""
    before, _, nonce = receive(sock, _HANDSHAKE_BYTES).partition(_CHALLENGE)
    if before or len(nonce) < _NONCE_BYTES:
        raise WrongKey
    prefix, name = (_SHA256, "sha256") if nonce.startswith(_SHA256) else (b"", "md5")
    _send(sock, prefix + hmac.digest(key, nonce, name))
    if receive(sock, _HANDSHAKE_BYTES) != _WELCOME:
        raise WrongKey
    nonce = prefix + os.urandom(len(nonce) - len(prefix))
    _send(sock, _CHALLENGE + nonce)
    proof = receive(sock, _HANDSHAKE_BYTES)
    if not hmac.compare_digest(proof, prefix + hmac.digest(key, nonce, name)):
        raise WrongKey
    _send(sock, _WELCOME)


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
    from dpm._base import networks, tunnel

    tunnel.start()  # first, since the server has little patience with a silent client
    tcp = networks.dial(networks.Endpoint(*address.tcp), _HANDSHAKE_SECONDS)
    return tunnel.wrap(tcp, address.key, is_server=False), True


def _open(address: Address, request: Request) -> socket.socket:
    """A server that many reach at once hangs up on some, who then come again."""
    key, deadline = bytes.fromhex(address.key), time.monotonic() + _CROWD_SECONDS
    while True:
        sock, is_tunnelled = _dial(address)
        with contextlib.ExitStack() as undo:
            undo.enter_context(sock)
            try:
                begin_handshake(sock, is_tunnelled)
                _authenticate(sock, key)
                _send(sock, json.dumps(request).encode())
                set_deadline(sock, 0)
                undo.pop_all()
                return sock
            except (EOFError, ConnectionError):
                if time.monotonic() > deadline:
                    raise
        time.sleep(_RETRY_SECONDS * os.urandom(1)[0] / 255)


def connect(address: Address, request: Request) -> socket.socket:
    """Authenticate both ways, and send the request."""
    try:
        return _open(address, request)
    except (BlockingIOError, TimeoutError):
        raise Timeout(
            f"the job did not answer within {_HANDSHAKE_SECONDS:g} s. It may be suspended, or in "
            "a long call that holds Python's global lock"
        ) from None
    except WrongKey:
        raise Error("the job refused the key: its entry belongs to another job") from None
    except (OSError, EOFError) as error:
        raise Error(
            f"cannot reach the job on {address.host}: {str(error) or 'it hung up'}"
        ) from None
