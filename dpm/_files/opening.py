"""The files of ``world.open``."""

import contextlib
import os
import time
from typing import IO, Any

_MODES = "w", "wt", "wb", "a", "at", "ab"
_PATIENCE_SECONDS, _LOOK_SECONDS = 30.0, 0.001


def check_mode(mode: Any) -> None:
    if mode not in _MODES:
        raise ValueError(
            f"world.open only adds to the end of a file, so mode must be one of "
            f"{', '.join(map(repr, _MODES))}, not {mode!r}. Use Python's open for any other"
        )


def _empty(path: str) -> None:
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666))


def empty_once(path: str, token: str | None) -> str | None:
    """Of the members that come with that token, one empties the file and the others wait for it.

    Returns on that one the marker by which they know, to be removed once all have been told.
    """
    folder, name = os.path.split(path)
    marker = os.path.join(folder, f".{name[-100:]}.dpm-{token}")
    try:
        descriptor = os.open(marker, os.O_WRONLY | os.O_CREAT | os.O_EXCL) if token else None
    except FileExistsError:
        _await_text(marker)
        return None
    except OSError:  # the folder is closed to new files, or the opening will say what is wrong
        descriptor = None
    try:
        _empty(path)
    finally:
        if descriptor is not None:
            os.write(descriptor, b"\n")
            os.close(descriptor)
    return None if descriptor is None else marker


def _await_text(marker: str) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    with contextlib.suppress(FileNotFoundError):
        while time.monotonic() < deadline:
            with open(marker, "rb") as file:  # over NFS, only a new opening sees the change
                if file.read():
                    return
            time.sleep(_LOOK_SECONDS)


class Muted:
    """A file that discards what it is given for now, even through its descriptor."""

    def __init__(self, file: IO[Any]) -> None:
        self._file, self._real = file, os.dup(file.fileno())
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), file.fileno(), inheritable=False)

    def restore(self) -> None:
        if not self._file.closed:
            self._file.flush()
            os.dup2(self._real, self._file.fileno(), inheritable=False)
            self._file.seek(0, os.SEEK_END)  # for `tell`
        os.close(self._real)
