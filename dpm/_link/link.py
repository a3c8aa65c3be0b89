"""A process's link to its supervisor. Python authenticates the connection, and the core has it."""

import contextlib
import os
import socket
import threading
from typing import Any

from dpm import _core
from dpm._base import connections, request_forms
from dpm._base.errors import Timeout
from dpm._link import folder
from dpm._link.frames import Frame, decode, encode
from dpm._link.messages import Terms


class Link:
    """Any thread may use it. It raises ``Error`` once the supervisor has ended."""

    def __init__(self, reads: int, writes: int) -> None:
        """The caller closes those descriptors."""
        self.core = _core.open_link(reads, writes)

    def tell(self, message: Any, data: bytes = b"", id_: int = _core.UNASKED) -> None:
        self.core.send(encode(id_, message), data)

    def wait_for(self, id_: int, seconds: float = -1) -> Frame:
        is_main = threading.current_thread() is threading.main_thread()
        return decode(self.core.receive(id_, seconds, is_main))

    def look_for(self, id_: int, seconds: float = 0) -> Frame | None:
        with contextlib.suppress(Timeout):
            return self.wait_for(id_, seconds)
        return None

    def ask(self, message: Any, seconds: float = -1) -> Frame:
        self.tell(message, id_=(id_ := self.core.new_id()))
        return self.wait_for(id_, seconds)


current: Link | None = None


def connect(terms: Terms, is_launched: bool, pid: int | None = None) -> socket.socket:
    """The link is for this process, or for the one with that ``pid``."""
    if terms.folder:
        return folder.connect(terms.folder, terms.number)
    hello = request_forms.for_link(terms.number, is_launched, pid)
    with connections.connect(connections.Address(*terms.address), hello) as connection:
        return socket.socket(fileno=os.dup(connection.fileno()))


def reach(terms: Terms, is_launched: bool = False) -> Link:
    """Return this process's link, which the first call opens."""
    global current
    if current is None:
        with connect(terms, is_launched) as sock:
            sock.setblocking(True)  # whatever the script's default timeout
            current = Link(sock.fileno(), sock.fileno())
        os.register_at_fork(after_in_child=current.core.hang_up)
    return current
