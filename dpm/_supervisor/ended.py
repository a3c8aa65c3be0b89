"""The last status of each job that has ended, which stays readable for a day."""

import contextlib
import json
import time
from pathlib import Path
from typing import Any

_SUFFIX = ".ended"
_KEPT_SECONDS = 24 * 3600.0


def _recent(folder: Path) -> dict[str, Path]:
    found = {}
    for path in sorted(folder.glob(f"*{_SUFFIX}")):
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime < _KEPT_SECONDS:
                found[path.stem] = path
            else:
                path.unlink()
    return found


def keep(folder: Path, status: dict[str, Any], state: str) -> None:
    _recent(folder)
    last: dict[str, Any] = status | {"state": state, "members": [], "waiting": None}
    with contextlib.suppress(OSError):
        (folder / (status["name"] + _SUFFIX)).write_text(json.dumps(last))


def forget(folder: Path, name: str) -> None:
    with contextlib.suppress(OSError):
        (folder / (name + _SUFFIX)).unlink()


def read(folder: Path, name: str) -> Any:
    """Return None if there is none."""
    with contextlib.suppress(KeyError, OSError, ValueError):
        return json.loads(_recent(folder)[name].read_text())
    return None
