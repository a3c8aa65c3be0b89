"""The names of running jobs: one private file each, with the job's address and key."""

import contextlib
import errno
import itertools
import json
import os
import re
import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from dpm._base import forms, private_folder, procfs
from dpm._base.connections import Address, remove_socket
from dpm._base.errors import UsageError, refusal
from dpm._base.run_options import RUN_OPTIONS
from dpm._supervisor import ended

_NAME = re.compile(r"\w[\w.+-]{0,63}")
_SUFFIX = ".job"
_ENTRY = {
    "pid": range(2**31),
    "birth": (str, None),
    "address": {"host": str, "path": str, "tcp": (list, None), "key": str},
}
_HEARTBEAT_SECONDS = 20.0
SILENCE_SECONDS = 180.0  # after which a job on another host, or in a container, counts as dead


class Record(NamedTuple):
    name: str
    pid: int
    birth: str  # tells the process from a later one with its pid
    address: Address


def check_name(name: Any) -> str:
    if not isinstance(name, str):
        raise refusal(TypeError(f"name must be a string, not {name!r}"))
    if not _NAME.fullmatch(name):
        raise refusal(
            ValueError(
                f"a job's name has up to 64 letters, digits or _.+- and does not start with any "
                f"of .+-, but this one is {name!r}"
            )
        )
    return name


def name_from(text: str) -> str:
    return re.sub(r"[^\w.+-]", "_", text).lstrip(".+-")[:56] or "job"


def _is_alive(record: Record) -> bool | None:
    """Return None if only its heartbeat can tell."""
    if record.address.host != socket.gethostname():
        return None
    if (is_alive := procfs.is_alive(record.pid, record.birth or "")) is not None:
        return is_alive
    # A container may share the temporary folder.
    with contextlib.suppress(OSError, ValueError), socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return {0: True, errno.ECONNREFUSED: False}.get(probe.connect_ex(record.address.path))
    return None


def _read(path: Path) -> Record | None:
    """Return a living job's record, and clean up after a dead one."""
    try:
        facts, silence = json.loads(path.read_text()), time.time() - path.stat().st_mtime
        if forms.find_problem(facts, _ENTRY, path.name):
            return None
        record = Record(path.stem, facts["pid"], facts["birth"], Address(**facts["address"]))
    except (OSError, ValueError, TypeError, RecursionError):
        return None
    if (is_alive := _is_alive(record)) or (is_alive is None and silence < SILENCE_SECONDS):
        return record
    path.unlink(missing_ok=True)
    if is_alive is False:
        remove_socket(record.address.path)
    return None


def records() -> list[Record]:
    return [
        record
        for path in sorted(private_folder.path().glob(f"*{_SUFFIX}"))
        if (record := _read(path))
    ]


def find(name: str) -> Record:
    known = {record.name: record for record in records()}
    if name not in known:
        others = f"Known jobs: {', '.join(known)}" if known else "No job is running"
        if last := ended.read(private_folder.path(), name):
            raise ValueError(f"{name} has {last['state']}, so there is no job named {name!r} now")
        raise ValueError(f"there is no job named {name!r}. {others}")
    return known[name]


def forget_job(job: str) -> None:
    """Its launches have ended. One that was killed on another host would seem to live on."""
    with contextlib.suppress(UsageError):
        for path in private_folder.path().glob(f"*{_SUFFIX}"):
            with contextlib.suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
                if json.loads(path.read_text())["job"] == job and _read(path):
                    path.unlink()


def require_free(name: str) -> None:
    path = private_folder.path() / (name + _SUFFIX)
    if record := _read(path):
        raise ValueError(
            f"the name {name!r} is in use by process {record.pid} on {record.address.host}; "
            "choose another"
        )
    if path.exists():
        raise ValueError(f"the name {name!r} is taken by {path}, which dpm cannot read")


def _spell_entry(address: Address) -> str:
    facts = {"pid": os.getpid(), "birth": procfs.own_birth(), "address": address._asdict()}
    return json.dumps(facts | {"job": RUN_OPTIONS.job})


class Registration:
    """Holds a name, or unless it ``must_match`` the first free one that starts with it."""

    def __init__(self, name: str, address: Address, must_match: bool) -> None:
        self._text = _spell_entry(address)
        for number in itertools.count(1):
            self.name = name if number == 1 else f"{name}-{number}"
            self._path = private_folder.path() / (self.name + _SUFFIX)
            _read(self._path)
            if self._claim():
                break
            if must_match:
                require_free(name)
                raise ValueError(f"the name {name!r} was in use a moment ago; try again")
        ended.forget(self._path.parent, self.name)
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="dpm heartbeat", daemon=True)
        self._thread.start()

    @contextlib.contextmanager
    def _draft(self) -> Iterator[str]:
        """So that the file appears whole or not at all, with mode 0600."""
        with tempfile.NamedTemporaryFile("w", dir=self._path.parent) as draft:
            draft.write(self._text)
            draft.flush()
            yield draft.name

    def _claim(self) -> bool:
        with self._draft() as draft:
            try:
                os.link(draft, self._path)
            except FileExistsError:
                return False
        return True

    def _beat(self) -> None:
        while not self._closing.wait(_HEARTBEAT_SECONDS):
            with contextlib.suppress(OSError):
                if not self._claim():  # another host may have taken a stalled job for dead
                    os.utime(self._path)

    def move(self, address: Address) -> None:
        earlier, self._text = self._text, _spell_entry(address)
        try:
            with self._draft() as draft:
                os.link(draft, f"{draft}.new")
                os.replace(f"{draft}.new", self._path)
        except OSError:  # the entry still serves this host
            self._text = earlier

    def leave_status(self, status: dict[str, Any], state: str) -> None:
        ended.keep(self._path.parent, status, state)

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        with contextlib.suppress(OSError):
            if self._path.read_text() == self._text:
                self._path.unlink()
