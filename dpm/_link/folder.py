"""Carries links through a shared folder, where a launch may not use TCP.

Each end of a link has one file there, with how much it has received, and what it has sent that the
other end has yet to confirm. So a file that gets lost is just written again. Each version has a new
name, because NFS looks past its cache only for a listing.
"""

import contextlib
import os
import secrets
import select
import shutil
import socket
import struct
import threading
import time
from collections.abc import Callable
from pathlib import Path

from dpm._base import procfs
from dpm._base.errors import Error

_SUFFIX = ".post"
_UP, _DOWN = "up", "down"  # towards the supervisor, and from it
_HEADER = struct.Struct("!QQ?")  # the bytes received, where those sent begin, and whether to hurry
_WINDOW_BYTES = 1 << 22
_IDLE_SECONDS, _EAGER_SECONDS = 0.1, 5e-4  # between two looks, at most and at least
_SHARES = 1 / 4, 1 / 300  # of the time since the last news, as a rule and in a hurry


class _End:
    def __init__(self, sock: socket.socket) -> None:
        self.sock, self.unconfirmed = sock, bytearray()
        self.received = self.confirmed = self.version = 0
        self.heard = -1  # the other end's version
        self.written: tuple[int, int, bool, int] | None = None  # what its file says


class _Carrier:
    """One thread for all the ends that a process has. A link's name begins with its launch's."""

    def __init__(self, folder: Path, side: str) -> None:
        self.folder, self._side = folder, side
        self.is_hurried = False  # as the supervisor sees it
        self._ends: dict[str, _End] = {}
        self._news_at = time.monotonic()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._carry, name="dpm folder", daemon=True)

    def _add(self, name: str) -> socket.socket:
        own, its = socket.socketpair()
        own.setblocking(True)
        its.setblocking(True)
        self._ends[name] = _End(own)
        return its

    def _path(self, name: str, version: int) -> Path:
        return self.folder / f"{name}.{self._side}.{version}"

    def _write(self, name: str, end: _End, is_listed: bool) -> None:
        state = end.received, end.confirmed, self.is_hurried, len(end.unconfirmed)
        if is_listed and state == end.written:
            return
        draft = self.folder / f".{name}.{self._side}"
        try:
            draft.write_bytes(_HEADER.pack(*state[:3]) + end.unconfirmed)
            draft.rename(self._path(name, end.version + 1))
        finally:
            draft.unlink(missing_ok=True)
        end.written, end.version = state, end.version + 1
        self._path(name, end.version - 1).unlink(missing_ok=True)

    def _read(self, end: _End, path: Path, version: int) -> None:
        content = path.read_bytes()
        received, start, is_hurried = _HEADER.unpack_from(content)
        del end.unconfirmed[: received - end.confirmed]
        news = content[_HEADER.size + end.received - start :]
        end.confirmed, end.received, end.heard = received, end.received + len(news), version
        if self._side == _UP:
            self.is_hurried = is_hurried
        if news:
            self._news_at = time.monotonic()
            end.sock.sendall(news)

    def _review(self, names: set[str]) -> None:
        """Those links have files."""

    def _look(self) -> None:
        files = [it.split(".") for it in os.listdir(self.folder)]
        files = [it for it in files if len(it) == 3 and it[0] and it[2].isdecimal()]
        self._review({name for name, _, _ in files})
        newest: dict[tuple[str, bool], tuple[int, str]] = {}
        for name, side, number in files:
            key, found = (name, side == self._side), (int(number), f"{name}.{side}.{number}")
            newest[key] = max(newest.get(key, found), found)
        for name, end in self._ends.items():
            version, file = newest.get((name, False), (-1, ""))
            with contextlib.suppress(
                OSError, struct.error
            ):  # it has been replaced, or is cut short
                if version > end.heard:
                    self._read(end, self.folder / file, version)
            self._write(name, end, newest.get((name, True), (0, ""))[0] == end.version)

    def _mend(self) -> None:
        """The folder is full, gone or out of reach, perhaps only for a moment."""

    def _take_input(self) -> None:
        quiet_seconds = (time.monotonic() - self._news_at) * _SHARES[self.is_hurried]
        poller, ends = select.poll(), {it.sock.fileno(): it for it in self._ends.values()}
        for descriptor, end in ends.items():
            if len(end.unconfirmed) < _WINDOW_BYTES:
                poller.register(descriptor, select.POLLIN)
        for descriptor, _ in poller.poll(
            1e3 * min(max(quiet_seconds, _EAGER_SECONDS), _IDLE_SECONDS)
        ):
            if sent := ends[descriptor].sock.recv(_WINDOW_BYTES):
                ends[descriptor].unconfirmed += sent
                self._news_at = time.monotonic()
            else:  # its reader has ended
                time.sleep(_IDLE_SECONDS)

    def _carry(self) -> None:
        while not self._closing.is_set():
            try:
                self._take_input()
                self._look()
            except OSError:
                self._mend()
                self._closing.wait(_IDLE_SECONDS)


def connect(folder: str, launch: int) -> socket.socket:
    """Return a launch's end of a new link, which lasts as long as this process."""
    carrier, name = _Carrier(Path(folder), _UP), f"{launch}-{secrets.token_hex(8)}"
    sock = carrier._add(name)
    try:
        carrier._write(name, carrier._ends[name], False)
    except OSError as error:
        sock.close()
        carrier._ends[name].sock.close()
        raise Error(
            f"{socket.gethostname()} cannot use {folder} ({error.strerror}). Give `dpm run` "
            "--listen all, or set DPM_DIR to a folder that all hosts share and that has room"
        ) from None
    carrier._thread.start()
    return sock


def _is_abandoned(folder: Path) -> bool:
    """Only a supervisor's own host can tell that it was killed."""
    with contextlib.suppress(ValueError):
        pid, birth, host = folder.stem.split("-", 2)
        return host == socket.gethostname() and procfs.is_alive(int(pid), birth) is False
    return False


def remove_abandoned(parent: Path) -> None:
    for folder in filter(_is_abandoned, parent.glob(f"*{_SUFFIX}")):
        shutil.rmtree(folder, ignore_errors=True)


class Listener(_Carrier):
    """The supervisor's ends, in a folder of its own. It calls ``accept`` with a launch's number."""

    def __init__(self, parent: Path, accept: Callable[[int, socket.socket], None]) -> None:
        name = f"{os.getpid()}-{procfs.own_birth()}-{socket.gethostname()}{_SUFFIX}"
        super().__init__(parent.absolute() / name, _DOWN)
        self.folder.mkdir(0o700)
        self._accept = accept
        self.ended: frozenset[int] = frozenset()  # the launches whose links are to be removed
        self._thread.start()

    def _review(self, names: set[str]) -> None:
        for name in names | self._ends.keys():
            if not (launch := name.partition("-")[0]).isdecimal():
                continue
            if int(launch) in self.ended:
                if end := self._ends.pop(name, None):
                    end.sock.close()
                for path in self.folder.glob(f"*{name}.*"):
                    path.unlink(missing_ok=True)
            elif name not in self._ends:
                self._accept(int(launch), self._add(name))

    def _mend(self) -> None:
        with contextlib.suppress(OSError):
            for folder in (self.folder.parent, self.folder):
                folder.mkdir(0o700, exist_ok=True)

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        shutil.rmtree(self.folder, ignore_errors=True)
