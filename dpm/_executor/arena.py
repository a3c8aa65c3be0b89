"""Memory that a caller shares with workers on its own host, for arrays on their way to them.

Through the manager, an array is copied into two sockets and out again. Here it is copied in and out
once, in memory that is used again and again.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import pickle
import weakref
from typing import Any

import numpy as np

_BLOCK_BYTES, _BLOCKS, _MOST_BLOCKS = 1 << 16, 1024, 256  # the last is for one array
_CLOSE_ON_EXEC = 1
_MARK = b"in the arena"  # with which no sealed value ends


class Arena:
    def __init__(self) -> None:
        # conda's Python is built for a C library so old that it has no os.memfd_create.
        self._descriptor = ctypes.CDLL(None).memfd_create(b"dpm arguments", _CLOSE_ON_EXEC)
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        os.ftruncate(self._descriptor, _BLOCKS * _BLOCK_BYTES)
        self._memory = mmap.mmap(self._descriptor, 0)
        self._path = f"/proc/{os.getpid()}/fd/{self._descriptor}"
        self._is_used = bytearray(_BLOCKS)
        self._blocks: dict[int, slice] = {}  # by definition

    @classmethod
    def open(cls) -> "Arena | None":
        """Return None if the system has none, or another process could not open it."""
        with contextlib.suppress(OSError, AttributeError):
            return cls() if os.stat(f"/proc/{os.getpid()}/fd").st_uid == os.getuid() else None
        return None

    def store(self, number: int, buffer: pickle.PickleBuffer) -> bytes | None:
        """Return what stands for the buffer, or None if there is no room."""
        data = buffer.raw()
        count = -(-data.nbytes // _BLOCK_BYTES)
        if count > _MOST_BLOCKS or (first := self._is_used.find(bytes(count))) < 0:
            return None
        self._blocks[number] = blocks = slice(first, first + count)
        self._is_used[blocks] = b"\1" * count
        start = first * _BLOCK_BYTES
        self._memory[start : start + data.nbytes] = data
        return pickle.dumps((self._path, start, data.nbytes)) + _MARK

    def free(self, number: int) -> None:
        if blocks := self._blocks.pop(number, None):
            self._is_used[blocks] = bytes(blocks.stop - blocks.start)


@functools.lru_cache(maxsize=1)
def _map(path: str) -> mmap.mmap:
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def fetch(payload: Any) -> Any:
    """Return a copy of the array that a definition's payload stands for, or else that payload."""
    if type(payload) is not bytes or not payload.endswith(_MARK):
        return payload
    path, start, size = pickle.loads(payload)
    try:
        return np.frombuffer(_map(path), np.uint8, size, start).copy()
    except MemoryError:
        return size  # as from a stream
