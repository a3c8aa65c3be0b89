"""A job's word to its ``dpm run`` on where a next launch should go: a file beside the names."""

from __future__ import annotations

import json
import secrets
from pathlib import Path
from typing import NamedTuple

from .._hosts import Hosts
from . import registry


class Word(NamedTuple):
    hosts: Hosts  # those in use
    size: int
    wanted: tuple[Hosts, int] | None = None  # if the job has stopped for a relaunch
    checkpoint: str = ""


def make_file() -> str:
    path = registry.folder() / f"{secrets.token_hex(8)}.next"
    path.touch(0o600)
    return str(path)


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
