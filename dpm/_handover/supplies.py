"""An old member's part of the data, which the successor's members fetch as they need it.

The part consists of the files that it would write for a checkpoint. They are served from memory,
to those who prove that they have the key, or else written to the shared folder.
"""

from __future__ import annotations

import contextlib
import io
import pickle
import shutil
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

Contents = dict[str, bytes | NDArray[Any]]


class Supply(NamedTuple):
    where: Path | connections.Address
    shapes: dict[str, tuple[int, ...] | None]  # by file; None for a pickle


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


@contextlib.contextmanager
def offer(
    contents: Contents, post: FolderPost | RemotePost, number: int, is_first: bool
) -> Iterator[Supply | str]:
    """Offer the files of a member of that launch. Gives a text if they cannot be offered."""
    shapes = {name: getattr(content, "shape", None) for name, content in contents.items()}
    with contextlib.ExitStack() as undo:
        supply: Supply | str
        try:
            if isinstance(post, RemotePost):
                listen = connections.own_address_towards(post.address)
                server = connections.Server(lambda client, _: _serve(contents, client), listen)
                supply = Supply(undo.enter_context(contextlib.closing(server)).address, shapes)
            else:
                (folder := post.folder / f"data-{number}").mkdir(exist_ok=True)
                if is_first:
                    undo.callback(shutil.rmtree, folder, ignore_errors=True)
                for name, content in contents.items():
                    with open(folder / name, "wb") as file:
                        files.write_content(file, content)
                supply = Supply(folder, shapes)
        except (OSError, ValueError) as error:
            supply = f"the data could not be passed on: {error}"
        yield supply


class ServedFiles(Files):
    def __init__(self, supplies: list[Supply], undo: contextlib.ExitStack) -> None:
        super().__init__(Path())
        self._supplies = {file: supply for supply in supplies for file in supply.shapes}
        self._connections: dict[str, Connection[Any, Any]] = {}  # by key
        self._undo = undo

    def _ask(self, file: str, index: Any) -> Connection[Any, Any]:
        address = self._supplies[file].where
        assert isinstance(address, connections.Address)
        if address.key not in self._connections:
            connection = connections.connect(address, {"ask": "data"})
            self._connections[address.key] = self._undo.enter_context(connection)
        self._connections[address.key].send((file, index))
        return self._connections[address.key]

    def shape(self, file: str) -> tuple[int, ...]:
        return self._supplies[file].shapes[file] or ()

    def _unpickle(self, file: str) -> Any:
        return pickle.loads(self._ask(file, None).recv_bytes())

    def _copy(self, target: NDArray[Any], file: str, index: Any) -> None:
        with io.FileIO(self._ask(file, index).fileno(), closefd=False) as stream:
            for piece in _pieces(target):
                packed = piece if piece.flags.c_contiguous else np.empty(piece.shape, piece.dtype)
                rest = _memory_of(packed)
                while rest:
                    if not (count := stream.readinto(rest)):
                        raise EOFError(f"the old launch ended in the middle of {file}")
                    rest = rest[count:]
                if packed is not piece:
                    piece[...] = packed


@contextlib.contextmanager
def fetching(supplies: list[Supply]) -> Iterator[Files]:
    with contextlib.ExitStack() as undo:
        where = supplies[0].where
        yield Files(where) if isinstance(where, Path) else ServedFiles(supplies, undo)
