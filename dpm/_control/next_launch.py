"""The file in which a job tells its ``dpm run`` where a next launch should go."""

import contextlib
import json
import os
import socket
from pathlib import Path
from typing import NamedTuple

from dpm._base.host_lists import Hosts
from dpm._base.procfs import birth_of
from dpm._control import registry


class Plan(NamedTuple):
    hosts: Hosts  # those in use
    size: int
    wanted: tuple[Hosts, int] | None = None  # hosts and size, if it stopped to be relaunched
    checkpoint: str = ""


def make_file() -> str:
    """Make a file named after this process, and remove those that killed ones have left."""
    folder, pid = registry.folder(), os.getpid()
    for other in filter(is_abandoned, folder.glob("*.next")):
        other.unlink(missing_ok=True)
    path = folder / f"{pid}-{birth_of(pid)}-{socket.gethostname()}.next"
    path.touch(0o600)
    return str(path)


def is_abandoned(path: Path) -> bool:
    """Whether its ``dpm run`` is known to be over. Only its own host can tell if it was killed."""
    with contextlib.suppress(ValueError):
        pid, birth, host = path.stem.split("-", 2)
        if host == socket.gethostname() and str(birth_of(int(pid))) != birth:
            return True
    return not path.exists()


def write(path: str, plan: Plan) -> None:
    with open(path, "r+") as file:
        file.truncate()
        json.dump(plan, file)


def take(path: str) -> Plan | None:
    try:
        plan = Plan(*json.loads(Path(path).read_text()))
        Path(path).write_text("")
    except (OSError, ValueError):
        return None
    return plan
