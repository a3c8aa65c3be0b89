"""Named inboxes, through which a supervisor and its launches exchange messages.

They are in the supervisor's memory if all can connect to it, and otherwise in a shared folder.
Either is the user's alone, so messages are pickled.
"""

from __future__ import annotations

import collections
import contextlib
import math
import os
import pickle
import secrets
import shutil
import socket
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from dpm._base import connections, procfs, time_limits
from dpm._base.errors import Error
from dpm._handover.messages import SUPERVISOR, Reminder

_SUFFIX, _DATA_SUFFIX = ".post", ".data"
_IDLE_SECONDS = 0.1  # between two looks into a folder
_REMINDER_SECONDS = 2.0
_EAGER_SECONDS = 5e-4
_EAGER_SHARE = 1 / 300  # of the time since the last message, if that is longer


class FolderError(Error):
    """The shared folder is full, gone or out of reach, perhaps only for a moment."""


class Post:
    """Any thread may use it. Raises ``Error`` if the supervisor is out of reach."""

    def send(self, inbox: str, message: Any) -> None:
        raise NotImplementedError

    def receive(self, inbox: str, seconds: float, is_urgent: bool = False) -> Any:
        """Return the next message, or None after that long."""
        raise NotImplementedError

    def refresh(self) -> None:
        """Have the next ``receive`` look for messages, however recent the last look was."""

    def prepare(self) -> None:
        """Another thread is about to use it, and will be in a hurry."""

    def mend(self) -> None:
        """For the supervisor, after a FolderError. It removes any data that is being passed."""


def new_inbox() -> str:
    return secrets.token_hex(8)


def wait_for(
    post: Post, inbox: str, if_lost: Any, is_urgent: bool = False, is_patient: bool = False
) -> Any:
    """The supervisor keeps the time limits, and a launch does not outlive it.

    Returns ``if_lost``, unless that is None, if the supervisor has never heard of the inbox.
    A patient wait outlasts trouble with the folder, for as long as new processes may take.
    """
    failed_seconds = 0.0
    while True:
        try:
            if (message := post.receive(inbox, _REMINDER_SECONDS, is_urgent)) is not None:
                return message
            if isinstance(post, FolderPost):
                post.send(SUPERVISOR, Reminder(inbox, if_lost))
            failed_seconds = 0.0
        except FolderError:
            if not is_patient or failed_seconds > time_limits.spawn_seconds():
                raise
            time.sleep(_IDLE_SECONDS)
            failed_seconds += _IDLE_SECONDS


class MemoryPost(Post):
    """The supervisor's own, which it serves to the others."""

    def __init__(self, on_message: Callable[[], object] = lambda: None) -> None:
        self._inboxes: dict[str, collections.deque[bytes]] = {}
        self._news = threading.Condition()
        self._on_message = on_message

    def _put(self, inbox: str, pickled: bytes) -> None:
        with self._news:
            self._inboxes.setdefault(inbox, collections.deque()).append(pickled)
            self._news.notify_all()
        self._on_message()

    def _take(self, inbox: str, seconds: float) -> bytes:
        with self._news:
            if not self._news.wait_for(lambda: inbox in self._inboxes, seconds):
                return pickle.dumps(None)
            pickled = self._inboxes[inbox].popleft()
            if not self._inboxes[inbox]:
                del self._inboxes[inbox]
            return pickled

    def send(self, inbox: str, message: Any) -> None:
        self._put(inbox, pickle.dumps(message))

    def receive(self, inbox: str, seconds: float, is_urgent: bool = False) -> Any:
        return pickle.loads(self._take(inbox, seconds))

    def serve(self, connection: Connection[Any, Any]) -> None:
        with connection, contextlib.suppress(EOFError, OSError):
            while True:
                inbox, pickled_or_seconds = connection.recv()
                if isinstance(pickled_or_seconds, bytes):
                    self._put(inbox, pickled_or_seconds)
                else:
                    connection.send_bytes(self._take(inbox, pickled_or_seconds))


class RemotePost(Post):
    def __init__(self, address: connections.Address) -> None:
        self.address = address
        self._idle: list[Connection[Any, Any]] = []

    def _connect(self) -> Connection[Any, Any]:
        return connections.connect(self.address, {"ask": "post"})

    def prepare(self) -> None:
        while len(self._idle) < 2:  # one for the caller's own next wait
            self._idle.append(self._connect())

    def _call(self, inbox: str, pickled_or_seconds: bytes | float) -> Any:
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = self._connect()
        try:
            connection.send((inbox, pickled_or_seconds))
            reply = None if isinstance(pickled_or_seconds, bytes) else connection.recv()
        except (EOFError, OSError):
            raise Error("the job's supervisor has ended") from None
        self._idle.append(connection)  # not after an interrupt, which leaves it out of step
        return reply

    def send(self, inbox: str, message: Any) -> None:
        self._call(inbox, pickle.dumps(message))

    def receive(self, inbox: str, seconds: float, is_urgent: bool = False) -> Any:
        return self._call(inbox, seconds)


def _is_abandoned(folder: Path) -> bool:
    """Only a supervisor's own host can tell that it was killed."""
    with contextlib.suppress(ValueError):
        pid, birth, host = folder.stem.split("-", 2)
        return host == socket.gethostname() and procfs.is_alive(int(pid), birth) is False
    return False


class FolderPost(Post):
    """A file for each message. Listing the folder has NFS look past its cache."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self._active_at = self._looked_at = 0.0

    @classmethod
    def make(cls, parent: Path) -> FolderPost:
        """Make one named after this process, and remove those that killed ones have left."""
        for other in filter(_is_abandoned, parent.glob(f"*{_SUFFIX}")):
            cls(other).close()
        name = f"{os.getpid()}-{procfs.own_birth()}-{socket.gethostname()}{_SUFFIX}"
        (parent / name).mkdir(0o700)
        return cls(parent.absolute() / name)

    def close(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def refresh(self) -> None:
        self._looked_at = -math.inf

    def mend(self) -> None:
        with contextlib.suppress(OSError):
            for folder in (self.folder.parent, self.folder):
                folder.mkdir(0o700, exist_ok=True)
            for folder in self.folder.glob(f"*{_DATA_SUFFIX}"):
                shutil.rmtree(folder)

    def _out_of_reach(self, error: OSError) -> FolderError:
        return FolderError(
            f"{socket.gethostname()} cannot use {self.folder} ({error.strerror}). Give `dpm run` "
            "--listen all, or set DPM_DIR to a folder that all hosts share and that has room"
        )

    def send(self, inbox: str, message: Any) -> None:
        name = f"{inbox}.{time.monotonic_ns():020}.{new_inbox()}"  # in each sender's order
        draft = self.folder / f".{name}"
        try:
            draft.write_bytes(pickle.dumps(message))
            draft.rename(self.folder / name)
        except OSError as error:
            with contextlib.suppress(OSError):
                draft.unlink()
            raise self._out_of_reach(error) from None
        self._active_at = time.monotonic()

    def _look(self, inbox: str) -> Any:
        try:
            names = [name for name in os.listdir(self.folder) if name.startswith(f"{inbox}.")]
            if not names:
                return None
            pickled = (path := self.folder / min(names)).read_bytes()
            path.unlink()
        except OSError as error:
            raise self._out_of_reach(error) from None
        self._active_at = time.monotonic()
        return pickle.loads(pickled)

    def receive(self, inbox: str, seconds: float, is_urgent: bool = False) -> Any:
        deadline = time.monotonic() + seconds
        while True:
            now = time.monotonic()
            eager = max(_EAGER_SECONDS, (now - self._active_at) * _EAGER_SHARE)
            look_at = self._looked_at + min(eager if is_urgent else _IDLE_SECONDS, _IDLE_SECONDS)
            time.sleep(max(min(look_at, deadline) - now, 0))
            if look_at > deadline:
                break
            looked_at, self._looked_at = self._looked_at, time.monotonic()
            if (message := self._look(inbox)) is not None:
                self._looked_at = looked_at  # for there may be more
                return message
        if _is_abandoned(self.folder):
            raise Error("the job's supervisor has ended")
        return None


_remote: dict[str, RemotePost] = {}  # by key, so that threads share their connections


def reach(where: Any) -> FolderPost | RemotePost:
    """``where`` is a folder's path, or the address of the supervisor's server."""
    if isinstance(where, str):
        return FolderPost(where)
    address = connections.Address(*where)
    return _remote.setdefault(address.key, RemotePost(address))


def tell_supervisor(where: Any, last_word: Any) -> None:
    """Return once it has arrived, for a process that is about to exit."""
    (reached := reach(where)).send(SUPERVISOR, last_word)
    reached.receive(new_inbox(), 0)  # on a connection, only a reply shows that
