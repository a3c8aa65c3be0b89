"""A job's word to its ``dpm run`` on where a next launch should go: a file beside the names."""

from __future__ import annotations

import contextlib
import json
import os
import socket
from pathlib import Path
from typing import NamedTuple

from dpm._base.host_lists import Hosts
from dpm._base.procfs import birth_of
from dpm._control import registry


class Word(NamedTuple):
    hosts: Hosts  # those in use
    size: int
    wanted: tuple[Hosts, int] | None = None  # if the job has stopped for a relaunch
    checkpoint: str = ""


def make_file() -> str:
    """Named after this process. The files of those that were killed on this host go."""
    folder, pid = registry.folder(), os.getpid()
    for other in filter(has_lost_its_reader, folder.glob("*.next")):
        other.unlink(missing_ok=True)
    path = folder / f"{pid}-{birth_of(pid)}-{socket.gethostname()}.next"
    path.touch(0o600)
    return str(path)


def has_lost_its_reader(path: Path) -> bool:
    """Whether its ``dpm run`` is known to be over. Of a kill, only its own host can tell."""
    with contextlib.suppress(ValueError):
        pid, birth, host = path.stem.split("-", 2)
        if host == socket.gethostname() and str(birth_of(int(pid))) != birth:
            return True
    return not path.exists()


def leave(path: str, word: Word) -> None:
    with open(path, "r+") as file:
        file.truncate()
        json.dump(word, file)


def take(path: str) -> Word | None:
    try:
        word = Word(*json.loads(Path(path).read_text()))
        Path(path).write_text("")
    except (OSError, ValueError):
        return None
    return word
