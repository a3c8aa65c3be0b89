"""An old member's part of the data, which the successor's members fetch as they need it.

The part consists of the files that it would write for a checkpoint. They are served from memory,
to those who prove that they have the key, or else written to the shared folder. The smallest go
along with the messages instead, which is quicker than a connection or a file.
"""

from __future__ import annotations

import contextlib
import io
import pickle
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from dpm._base import connections
from dpm._checkpoint import files
from dpm._data.parts import Files, as_bytes
from dpm._handover.post import FolderPost, RemotePost
from numpy.typing import NDArray

_PIECE_BYTES = 1 << 20  # of a strided array, which is packed piece by piece
_ENCLOSED_BYTES = 1 << 18  # of all members together

Contents = dict[str, bytes | NDArray[Any]]


class Supply(NamedTuple):
    shapes: dict[str, tuple[int, ...] | None]  # by file; None for a pickle
    nbytes: int
    enclosed: Contents
    where: Path | connections.Address | None  # the rest are


def _pieces(array: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """Cut it, in C's order, into views that are contiguous or small."""
    if array.flags.c_contiguous or array.nbytes <= _PIECE_BYTES or array.size == 1:
        yield array
    elif (rows := _PIECE_BYTES * len(array) // array.nbytes) == 0:
        for index in range(len(array)):
            yield from _pieces(array[index : index + 1] if array.ndim == 1 else array[index])
    else:
        yield from (array[start : start + rows] for start in range(0, len(array), rows))


def _memory_of(array: NDArray[Any]) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _serve(contents: Contents, connection: Connection[Any, Any]) -> None:
    with connection, open(connection.fileno(), "wb", closefd=False) as stream:
        while True:  # until the EOFError
            file, index = connection.recv()
            if isinstance(content := contents[file], bytes):
                connection.send_bytes(content)
                continue
            for piece in _pieces(as_bytes(content)[index]):
                stream.write(_memory_of(np.ascontiguousarray(piece)))
            stream.flush()


def _receive(connection: Connection[Any, Any], target: NDArray[Any]) -> None:
    with io.FileIO(connection.fileno(), closefd=False) as stream:
        for piece in _pieces(target):
            packed = piece if piece.flags.c_contiguous else np.empty(piece.shape, piece.dtype)
            rest = _memory_of(packed)
            while rest:
                if not (count := stream.readinto(rest)):
                    raise EOFError("the old launch has ended before it had passed on all its data")
                rest = rest[count:]
            if packed is not piece:
                piece[...] = packed


def _size_of(content: bytes | NDArray[Any]) -> int:
    return len(content) if isinstance(content, bytes) else content.nbytes


def _choose_enclosed(contents: Contents, room: int) -> Contents:
    """Take the smallest first. An array goes as raw items, and an empty one is never read."""
    enclosed: Contents = {}
    for name, content in sorted(contents.items(), key=lambda item: _size_of(item[1])):
        if (room := room - _size_of(content)) < 0:
            break
        if not isinstance(content, bytes):
            content = as_bytes(content) if content.nbytes else b""
        enclosed[name] = content
    return enclosed


def _publish(
    contents: Contents, post: FolderPost | RemotePost, undo: contextlib.ExitStack
) -> Path | connections.Address:
    if isinstance(post, RemotePost):
        listen = connections.own_address_towards(post.address)
        server = connections.Server(lambda client, _: _serve(contents, client), listen)
        return undo.enter_context(contextlib.closing(server)).address
    for name, content in contents.items():
        undo.callback((post.folder / name).unlink, missing_ok=True)
        with open(post.folder / name, "wb") as file:
            files.write_content(file, content)
    return post.folder


@contextlib.contextmanager
def offer(contents: Contents, post: FolderPost | RemotePost, size: int) -> Iterator[Supply | str]:
    """Offer the files of one of ``size`` members, or give the reason why not."""
    shapes = {name: getattr(content, "shape", None) for name, content in contents.items()}
    enclosed = _choose_enclosed(contents, _ENCLOSED_BYTES // size)
    rest = {name: content for name, content in contents.items() if name not in enclosed}
    with contextlib.ExitStack() as undo:
        supply: Supply | str
        try:
            where = _publish(rest, post, undo) if rest else None
            supply = Supply(shapes, sum(map(_size_of, contents.values())), enclosed, where)
        except (OSError, ValueError) as error:
            supply = f"the data could not be passed on: {error}"
        yield supply


class SuppliedFiles(Files):
    def __init__(self, supplies: list[Supply]) -> None:
        folders = (supply.where for supply in supplies if isinstance(supply.where, Path))
        super().__init__(next(folders, Path()))
        self._supplies = {file: supply for supply in supplies for file in supply.shapes}
        self._connections: dict[str, Connection[Any, Any]] = {}  # by key

    def close(self) -> None:
        for connection in self._connections.values():
            connection.close()

    def _ask(self, address: connections.Address, file: str, index: Any) -> Connection[Any, Any]:
        if address.key not in self._connections:
            self._connections[address.key] = connections.connect(address, {"ask": "data"})
        self._connections[address.key].send((file, index))
        return self._connections[address.key]

    def shape(self, file: str) -> tuple[int, ...]:
        return self._supplies[file].shapes[file] or ()

    def _unpickle(self, file: str) -> Any:
        supply = self._supplies[file]
        if isinstance(content := supply.enclosed.get(file), bytes):
            return pickle.loads(content)
        if isinstance(supply.where, connections.Address):
            return pickle.loads(self._ask(supply.where, file, None).recv_bytes())
        return super()._unpickle(file)

    def _copy(self, target: NDArray[Any], file: str, index: Any) -> None:
        supply = self._supplies[file]
        if isinstance(content := supply.enclosed.get(file), np.ndarray):
            target[...] = content[index]
        elif isinstance(supply.where, connections.Address):
            _receive(self._ask(supply.where, file, index), target)
        else:
            super()._copy(target, file, index)
