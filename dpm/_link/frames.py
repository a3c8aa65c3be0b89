"""Messages as the frames of csrc/core/link/frames.h.

A frame's topic is the name of a message's class in lower case, and its JSON has the fields.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from dpm import _core

_ID_BYTES = 8
_TOPICS: dict[bytes, Any] = {}
Data = bytes | memoryview


class Frame(NamedTuple):
    id: int
    message: Any
    data: Data = b""


class Done(NamedTuple):
    """An answer with nothing to say; or a frame whose data says it all."""


def add_topics(names: Mapping[str, Any]) -> None:
    """Each named tuple among a module's names becomes a topic."""
    for name, kind in names.items():
        if hasattr(kind, "_asdict") and _TOPICS.setdefault(name.lower().encode(), kind) is not kind:
            raise ValueError(f"two messages are named {name}")


def encode(id_: int, message: Any) -> bytes:
    """Return a frame up to its data."""
    text = f"{type(message).__name__.lower()}\0{json.dumps(message._asdict())}\0"
    return id_.to_bytes(_ID_BYTES, "big") + text.encode()


def decode(whole: bytes) -> Frame:
    topic_end = whole.index(0, _ID_BYTES)
    json_end = whole.index(0, topic_end + 1)
    fields = json.loads(whole[topic_end + 1 : json_end].decode(errors="replace"))
    message = _TOPICS[whole[_ID_BYTES:topic_end]](**fields)
    return Frame(
        int.from_bytes(whole[:_ID_BYTES], "big"), message, memoryview(whole)[json_end + 1 :]
    )


def send(connection: Connection[Any, Any], message: Any, data: Data = b"") -> None:
    """For a process that does without the core's link and its thread, as one that forks must."""
    connection.send_bytes(encode(_core.UNASKED, message) + data)


def receive(connection: Connection[Any, Any]) -> Frame:
    return decode(connection.recv_bytes())


add_topics({"Done": Done})
