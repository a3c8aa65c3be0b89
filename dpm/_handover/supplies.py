"""An old member's part of the data, which the successor's members fetch as they need it.

The part consists of the files that it would write for a checkpoint. They are served from memory,
to those who prove that they have the key, or else written to the shared folder. The smallest go
along with the messages instead, which is quicker than a connection or a file.
"""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from dpm._base import connections, networks
from dpm._base.networks import Endpoint
from dpm._checkpoint import files
from dpm._data.parts import Files, as_bytes
from dpm._handover import channels, streams
from dpm._handover.channels import Channel, open_channel
from dpm._handover.post import FolderPost, RemotePost
from numpy.typing import NDArray

_ENCLOSED_BYTES = 1 << 18  # of all members together

Contents = dict[str, bytes | NDArray[Any]]


class Supply(NamedTuple):
    shapes: dict[str, tuple[int, ...] | None]  # by file; None for a pickle
    nbytes: int
    enclosed: Contents
    where: Path | connections.Address | None  # the rest are


def _serve(contents: Contents, connection: Connection[Any, Any], key: str) -> None:
    with connection:
        channel = open_channel(connection, key, is_server=True)
        while True:  # until the EOFError
            file, index = channel.receive_object()
            if isinstance(content := contents[file], bytes):
                channel.send_pickle(content)
            else:
                streams.send(channel, as_bytes(content)[index])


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


def prepare(post: FolderPost | RemotePost) -> None:
    """Load now what would otherwise lengthen the pause."""
    if isinstance(post, RemotePost) and post.address.tcp:
        channels.warm_up()
        networks.list_own_addresses()


def _publish(
    contents: Contents, post: FolderPost | RemotePost, undo: contextlib.ExitStack
) -> Path | connections.Address:
    if isinstance(post, FolderPost):
        folder = undo.enter_context(post.lend_folder())
        for name, content in contents.items():
            with open(folder / name, "wb") as file:
                files.write_content(file, content)
        return folder
    supervisor = post.address
    listen = networks.towards(Endpoint(*supervisor.tcp)) if supervisor.tcp else None
    key = supervisor.key
    server = connections.Server(
        lambda client, _: _serve(contents, client, key), listen, key, is_tunnelled=False
    )
    # The address goes by MPI, in clear. Both launches have the supervisor's key already.
    return undo.enter_context(contextlib.closing(server)).address._replace(key="")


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
    def __init__(self, supplies: list[Supply], post: FolderPost | RemotePost) -> None:
        super().__init__(Path())
        self._key = post.address.key if isinstance(post, RemotePost) else ""
        self._supplies = {file: supply for supply in supplies for file in supply.shapes}
        self._channels: dict[tuple[str, str], Channel] = {}  # by host and socket

    def _path(self, file: str) -> Path:
        folder = self._supplies[file].where
        assert isinstance(folder, Path)
        return folder / file

    def close(self) -> None:
        for channel in self._channels.values():
            channel.connection.close()

    def _ask(self, address: connections.Address, file: str, index: Any) -> Channel:
        if (server := address[:2]) not in self._channels:
            address = address._replace(key=self._key)
            connection = connections.connect(address, {"ask": "data"}, is_tunnelled=False)
            self._channels[server] = open_channel(connection, self._key, is_server=False)
        self._channels[server].send_pickle(pickle.dumps((file, index)))
        return self._channels[server]

    def shape(self, file: str) -> tuple[int, ...]:
        return self._supplies[file].shapes[file] or ()

    def _unpickle(self, file: str) -> Any:
        supply = self._supplies[file]
        if isinstance(content := supply.enclosed.get(file), bytes):
            return pickle.loads(content)
        if isinstance(supply.where, connections.Address):
            return self._ask(supply.where, file, None).receive_object()
        return super()._unpickle(file)

    def _copy(self, target: NDArray[Any], file: str, index: Any) -> None:
        supply = self._supplies[file]
        if isinstance(content := supply.enclosed.get(file), np.ndarray):
            target[...] = content[index]
        elif isinstance(supply.where, connections.Address):
            streams.receive(self._ask(supply.where, file, index), target)
        else:
            super()._copy(target, file, index)
