"""The bytes of a handover on a socket: as they are within a host, and encrypted between hosts.

They do not go through the tunnel, whose copies would make the pause five times longer.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import hashlib
import io
import os
import pickle
import socket
import struct
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

_PIPE_BYTES = 1 << 20
_FRAME_BYTES = 1 << 18  # so that a frame stays in the cache between the cipher and the socket
_TAG_BYTES = _SALT_BYTES = 16
_LENGTH = struct.Struct("!Q")

_vmsplice = ctypes.CDLL(None).vmsplice
_vmsplice.argtypes = ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_uint
_vmsplice.restype = ctypes.c_ssize_t


class Channel:
    def __init__(self, connection: Connection[Any, Any]) -> None:
        self.connection = connection
        self._socket = io.FileIO(connection.fileno(), "r+", closefd=False)

    def _lend(self, data: memoryview) -> int:
        """Have the socket refer to the pages, which spares a copy. Returns the bytes sent.

        A sandbox may forbid it. The data must not change until the other end has read it.
        """
        sent, start = 0, np.frombuffer(data, np.uint8).ctypes.data
        out_of_pipe, into_pipe = os.pipe()
        with io.FileIO(out_of_pipe), io.FileIO(into_pipe, "w"):
            with contextlib.suppress(PermissionError):
                fcntl.fcntl(into_pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
            while sent < len(data):
                span = (ctypes.c_size_t * 2)(start + sent, len(data) - sent)
                if (count := _vmsplice(into_pipe, span, 1, 0)) <= 0:
                    break
                sent += count
                while count:
                    count -= os.splice(out_of_pipe, self._socket.fileno(), count)
        return sent

    def _write_all(self, data: memoryview) -> None:
        while data:
            data = data[self._socket.write(data) :]

    def _read_all(self, target: memoryview) -> None:
        while target:
            if not (count := self._socket.readinto(target)):
                raise EOFError("the old launch has ended before it had passed on all its data")
            target = target[count:]

    def write(self, data: memoryview) -> None:
        self._write_all(data[self._lend(data) if len(data) > _PIPE_BYTES else 0 :])

    def read_into(self, target: memoryview) -> None:
        self._read_all(target)

    def send_pickle(self, pickled: bytes) -> None:
        self.write(memoryview(_LENGTH.pack(len(pickled))))
        self.write(memoryview(pickled))

    def receive_object(self) -> Any:
        self.read_into(memoryview(length := bytearray(_LENGTH.size)))
        self.read_into(memoryview(pickled := bytearray(*_LENGTH.unpack(length))))
        return pickle.loads(pickled)


def _cipher(key: bytes, number: int) -> Any:
    from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

    return Cipher(algorithms.AES(key), modes.GCM(number.to_bytes(12, "big")))


def warm_up() -> None:
    """The cipher's first use takes tens of milliseconds, so a job has it before it pauses."""
    _cipher(bytes(32), 0).encryptor().finalize()


class EncryptedChannel(Channel):
    """Frames of AES-GCM, each after its length. Their numbers are the nonces, and are not sent.

    Each direction has a key that depends on a fresh salt from both ends. So no frame can be
    changed, dropped, repeated or taken from another connection.
    """

    def __init__(self, connection: Connection[Any, Any], key: str, is_server: bool) -> None:
        super().__init__(connection)
        connection.send_bytes(own := os.urandom(_SALT_BYTES))
        other = connection.recv_bytes(_SALT_BYTES)
        self._write_key, self._read_key = (
            hashlib.blake2b(bytes([is_servers]) + salts, key=bytes.fromhex(key)).digest()[:32]
            for is_servers, salts in ((is_server, own + other), (not is_server, other + own))
        )
        self._written = self._read = 0
        self._frame = memoryview(bytearray(_LENGTH.size + _FRAME_BYTES + _TAG_BYTES))
        self._unread = memoryview(b"")

    def write(self, data: memoryview) -> None:
        for start in range(0, len(data), _FRAME_BYTES):
            plain, self._written = data[start : start + _FRAME_BYTES], self._written + 1
            encryptor = _cipher(self._write_key, self._written).encryptor()
            _LENGTH.pack_into(self._frame, 0, len(plain))
            end = _LENGTH.size + encryptor.update_into(plain, self._frame[_LENGTH.size :])
            encryptor.finalize()
            self._frame[end : end + _TAG_BYTES] = encryptor.tag
            self._write_all(self._frame[: end + _TAG_BYTES])

    def _decrypt_frame(self, target: memoryview) -> memoryview:
        """Return its content, which is at the start of the target if it fits."""
        from cryptography.exceptions import InvalidTag

        self._read_all(self._frame[: _LENGTH.size])
        length = min(*_LENGTH.unpack_from(self._frame), _FRAME_BYTES)
        self._read_all(frame := self._frame[: length + _TAG_BYTES])
        plain = target[:length] if length <= len(target) else memoryview(bytearray(length))
        self._read += 1
        decryptor = _cipher(self._read_key, self._read).decryptor()
        decryptor.update_into(frame[:length], plain)
        try:
            decryptor.finalize_with_tag(bytes(frame[length:]))
        except InvalidTag:
            raise OSError("the data of the handover was changed on its way") from None
        return plain

    def read_into(self, target: memoryview) -> None:
        while target:
            is_in_place = not self._unread
            plain = self._unread or self._decrypt_frame(target)
            count = min(len(plain), len(target))
            if not (is_in_place and count == len(plain)):
                target[:count] = plain[:count]
            target, self._unread = target[count:], plain[count:]


def open_channel(connection: Connection[Any, Any], key: str, is_server: bool) -> Channel:
    with socket.socket(fileno=os.dup(connection.fileno())) as sock:
        sock.setblocking(True)  # whatever the script's default timeout
        is_near = sock.family == socket.AF_UNIX
    return Channel(connection) if is_near else EncryptedChannel(connection, key, is_server)
