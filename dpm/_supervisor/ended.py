"""The last status of each job that has ended, which stays readable for a day."""

import contextlib
import json
import os
import time
from typing import Any

from dpm._base import private_folder

_SUFFIX = ".ended"
_KEPT_SECONDS = 24 * 3600.0


def _recent(folder: str) -> dict[str, str]:
    found = {}
    for name, path in private_folder.list_files(folder, _SUFFIX).items():
        with contextlib.suppress(OSError):
            if time.time() - os.stat(path).st_mtime < _KEPT_SECONDS:
                found[name] = path
            else:
                os.unlink(path)
    return found


def keep(folder: str, status: dict[str, Any], state: str) -> None:
    _recent(folder)
    last: dict[str, Any] = status | {"state": state, "members": [], "waiting": None}
    path = os.path.join(folder, status["name"] + _SUFFIX)
    with contextlib.suppress(OSError), open(path, "w") as file:
        file.write(json.dumps(last))


def forget(folder: str, name: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(os.path.join(folder, name + _SUFFIX))


def read(folder: str, name: str) -> Any:
    """Return None if there is none."""
    with contextlib.suppress(KeyError, OSError, ValueError), open(_recent(folder)[name]) as file:
        return json.load(file)
    return None
