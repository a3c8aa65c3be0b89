"""The names of running jobs: one private file each, with the job's address and key."""

import contextlib
import errno
import json
import os
import re
import socket
import time
from typing import Any, NamedTuple

from dpm._base import forms, private_folder, procfs
from dpm._base.dialing import Address, remove_socket
from dpm._base.errors import refusal
from dpm._supervisor import ended

_NAME = re.compile(r"\w[\w.+-]{0,63}")
SUFFIX = ".job"
_ENTRY = {
    "pid": range(2**31),
    "birth": (str, None),
    "address": {"host": str, "path": str, "tcp": (list, None), "key": str},
}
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


def read(path: str) -> Record | None:
    """Return a living job's record, and clean up after a dead one."""
    name = os.path.basename(path).removesuffix(SUFFIX)
    try:
        with open(path) as file:
            facts, silence = json.load(file), time.time() - os.stat(path).st_mtime
        if forms.find_problem(facts, _ENTRY, name):
            return None
        record = Record(name, facts["pid"], facts["birth"], Address(**facts["address"]))
    except (OSError, ValueError, TypeError, RecursionError):
        return None
    if (is_alive := _is_alive(record)) or (is_alive is None and silence < SILENCE_SECONDS):
        return record
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
    if is_alive is False:
        remove_socket(record.address.path)
    return None


def records() -> list[Record]:
    paths = private_folder.list_files(private_folder.path(), SUFFIX).values()
    return list(filter(None, map(read, paths)))


def find(name: str) -> Record:
    known = {record.name: record for record in records()}
    if name not in known:
        others = f"Known jobs: {', '.join(known)}" if known else "No job is running"
        if last := ended.read(private_folder.path(), name):
            raise ValueError(f"{name} has {last['state']}, so there is no job named {name!r} now")
        raise ValueError(f"there is no job named {name!r}. {others}")
    return known[name]


def require_free(name: str) -> None:
    path = os.path.join(private_folder.path(), name + SUFFIX)
    if record := read(path):
        raise ValueError(
            f"the name {name!r} is in use by process {record.pid} on {record.address.host}; "
            "choose another"
        )
    if os.path.exists(path):
        raise ValueError(f"the name {name!r} is taken by {path}, which dpm cannot read")
