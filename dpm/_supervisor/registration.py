"""Taking a name among those of registry.py, and holding it."""

import contextlib
import itertools
import json
import os
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dpm._base import private_folder, procfs
from dpm._base.dialing import Address
from dpm._base.errors import UsageError
from dpm._base.run_options import RUN_OPTIONS
from dpm._supervisor import ended, registry

_HEARTBEAT_SECONDS = 20.0


def forget_job(job: str) -> None:
    """Its launches have ended. One that was killed on another host would seem to live on."""
    with contextlib.suppress(UsageError):
        for path in Path(private_folder.path()).glob(f"*{registry.SUFFIX}"):
            with contextlib.suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
                if json.loads(path.read_text())["job"] == job and registry.read(str(path)):
                    path.unlink()


def _spell_entry(address: Address) -> str:
    facts = {"pid": os.getpid(), "birth": procfs.own_birth(), "address": address._asdict()}
    return json.dumps(facts | {"job": RUN_OPTIONS.job})


class Registration:
    """Holds a name, or unless it ``must_match`` the first free one that starts with it."""

    def __init__(self, name: str, address: Address, must_match: bool) -> None:
        self._text = _spell_entry(address)
        for number in itertools.count(1):
            self.name = name if number == 1 else f"{name}-{number}"
            self._path = Path(private_folder.path(), self.name + registry.SUFFIX)
            registry.read(str(self._path))
            if self._claim():
                break
            if must_match:
                registry.require_free(name)
                raise ValueError(f"the name {name!r} was in use a moment ago; try again")
        ended.forget(str(self._path.parent), self.name)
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
        ended.keep(str(self._path.parent), status, state)

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        with contextlib.suppress(OSError):
            if self._path.read_text() == self._text:
                self._path.unlink()
