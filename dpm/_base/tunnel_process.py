"""Carries a process's connections through TLS. It is a script, and needs nothing of dpm.

Its input is a socket that brings the orders of ``tunnel.py``. For each TCP connection the process
keeps one end of a Unix socket, on which C can read and write as well as Python. What it has
written there goes out even if it then crashes, or holds Python's global lock for hours.

Both hosts derive one certificate from the connection's key, and accept no other.
"""

import contextlib
import datetime
import functools
import hashlib
import json
import os
import resource
import select
import signal
import socket
import ssl
from collections.abc import Iterator

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

SECURED, OTHER_KEY = b"+", b"-"  # the first byte that the process reads; as in tunnel.py
_CHUNK_BYTES = 1 << 18
_RECORD_BYTES = 1 << 14
_ORDER_BYTES = 1024
_LAST_SECONDS = 8.0  # for a host to take what is left, once the process has let go


def _certify(key: str) -> tuple[bytes, bytes]:
    private = Ed25519PrivateKey.from_private_bytes(hashlib.sha256(f"tls {key}".encode()).digest())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "dpm")])
    always = datetime.datetime(1970, 1, 2), datetime.datetime(9999, 1, 1)  # whatever the clocks say
    builder = x509.CertificateBuilder(name, name, private.public_key(), 1, *always)
    pem, form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    return (
        builder.sign(private, None).public_bytes(pem),
        private.private_bytes(pem, form, serialization.NoEncryption()),
    )


@contextlib.contextmanager
def _as_file(content: bytes) -> Iterator[str]:
    """ssl reads keys only from files, and a pipe keeps them off the disk."""
    reading, writing = os.pipe()
    with open(writing, "wb") as pipe:
        pipe.write(content)
    with open(reading):
        yield f"/proc/self/fd/{reading}"


@functools.lru_cache(64)
def _context(key: str, is_server: bool) -> ssl.SSLContext:
    certificate, private = _certify(key)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version, context.check_hostname = ssl.TLSVersion.TLSv1_3, False
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(cadata=certificate.decode())
    with _as_file(certificate) as certificate_file, _as_file(private) as private_file:
        context.load_cert_chain(certificate_file, private_file)
    if is_server:
        context.num_tickets = 0
    return context


class _End:
    """A socket that never blocks."""

    def __init__(self, descriptor: int) -> None:
        self.socket = socket.socket(fileno=descriptor)
        self.socket.setblocking(False)
        self.unsent = bytearray()
        self.has_ended = False

    def read(self) -> bytes:
        data = b""
        try:
            data = self.socket.recv(_CHUNK_BYTES)
        except BlockingIOError:
            return data
        except OSError:
            pass
        self.has_ended = not data
        return data

    def write(self, data: bytes) -> None:
        self.unsent += data
        try:
            if self.unsent:
                del self.unsent[: self.socket.send(self.unsent)]
        except BlockingIOError:
            pass
        except OSError:  # reading finds the end, after all that has come before it
            self.unsent.clear()


class _Stream:
    def __init__(self, far: int, near: int, key: str, is_server: bool) -> None:
        self.far, self.near = _End(far), _End(near)
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = _context(key, is_server).wrap_bio(self._incoming, self._outgoing, is_server)
        self._is_secured = False
        self.far.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def expect_answers(self, seconds: float) -> None:
        tcp = self.far.socket
        tcp.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
        tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
        limit_ms = int(min(seconds * 1e3, 2**31 - 1))
        tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, limit_ms)

    def _decrypt(self, data: bytes) -> bytes:
        """Whatever has been tampered with ends the stream."""
        self._incoming.write(data)
        plain = []
        try:
            if not self._is_secured:
                self._tls.do_handshake()
                self._is_secured = True
                plain.append(SECURED)
            while self._incoming.pending or self._tls.pending():
                if not (record := self._tls.read(_RECORD_BYTES)):
                    raise ssl.SSLError("the other end has closed")
                plain.append(record)
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLError as error:
            self.far.has_ended = True
            plain += [OTHER_KEY] * isinstance(error, ssl.SSLCertVerificationError)
        return b"".join(plain)

    def _may_read(self, source: _End) -> bool:
        target = self.far if source is self.near else self.near
        return not (source.has_ended or target.unsent)

    def advance(self) -> bool:
        """Move what can be moved. Returns whether the stream is over."""
        far, near = self.far, self.near
        near.write(self._decrypt(far.read()) if self._may_read(far) else b"")
        if self._may_read(near) and not far.has_ended and (data := near.read()):
            if not self._is_secured:  # the process must wait for SECURED
                return True
            self._tls.write(data)
        far.write(self._outgoing.read())
        if near.has_ended and not far.unsent:
            # Closing could reset the connection, and so drop what is under way.
            with contextlib.suppress(OSError):
                far.socket.shutdown(socket.SHUT_WR)
            self.expect_answers(_LAST_SECONDS)
        return (far.has_ended and not near.unsent) or (near.has_ended and not self._is_secured)

    def wishes(self, end: _End) -> int:
        reads = self._may_read(end) and not self.far.has_ended
        return select.POLLIN * reads | select.POLLOUT * bool(end.unsent)


class _Tunnel:
    def __init__(self, orders: socket.socket) -> None:
        self._orders: socket.socket | None = orders
        self._poller = select.epoll()
        self._poller.register(orders, select.POLLIN)
        self._streams: dict[int, _Stream] = {}  # by the inode of the process's socket
        self._owners: dict[int, int] = {}  # that, by each of the stream's descriptors
        self._watched: dict[int, int] = {}  # the events, by descriptor

    def _watch(self, descriptor: int, events: int) -> None:
        """A descriptor that is watched for nothing would still report its peer's end."""
        if events != (before := self._watched.pop(descriptor, 0)):
            if before:
                self._poller.unregister(descriptor)
            if events:
                self._poller.register(descriptor, events)
        if events:
            self._watched[descriptor] = events

    def _advance(self, inode: int) -> None:
        stream = self._streams[inode]
        is_over = stream.advance()
        for end in stream.far, stream.near:
            self._watch(end.socket.fileno(), 0 if is_over else stream.wishes(end))
            if is_over:
                del self._owners[end.socket.fileno()]
                end.socket.close()
        if is_over:
            del self._streams[inode]

    def _obey(self, orders: socket.socket) -> None:
        text, descriptors, _, _ = socket.recv_fds(orders, _ORDER_BYTES, 2)
        if not text:
            self._poller.unregister(orders)
            self._orders = None
            return
        inode, *order = json.loads(text)
        if len(descriptors) == 2:
            self._streams[inode] = _Stream(descriptors[0], descriptors[1], *order)
            self._owners |= dict.fromkeys(descriptors, inode)
            self._advance(inode)
        elif descriptors:  # there was no room for the other
            os.close(descriptors[0])
        elif inode in self._streams:
            self._streams[inode].expect_answers(*order)

    def run(self) -> None:
        while self._orders or self._streams:
            for descriptor, _ in self._poller.poll():
                if self._orders and descriptor == self._orders.fileno():
                    self._obey(self._orders)
                elif descriptor in self._owners:
                    self._advance(self._owners[descriptor])


if __name__ == "__main__":
    if os.fork():  # so that the process has no child which it does not know of
        os._exit(0)
    for output in 1, 2:
        os.dup2(os.open(os.devnull, os.O_WRONLY), output)
    # A scheduler signals every process, and a job needs its connections while it saves.
    for number in signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2:
        signal.signal(number, signal.SIG_IGN)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    _Tunnel(socket.socket(fileno=0)).run()
    os._exit(0)  # at once, since its host may be about to be given back
