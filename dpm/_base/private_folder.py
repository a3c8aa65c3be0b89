"""The folder ``DPM_DIR``, which is the user's alone, and the user's key in it."""

import contextlib
import os
from pathlib import Path

from dpm._base import sealing
from dpm._base.errors import UsageError

_KEY_FILE = "key"


def locate() -> Path:
    return Path(os.environ.get("DPM_DIR") or os.path.expanduser("~/.dpm"))


def path() -> Path:
    """Make the folder if need be, and check that it is private."""
    folder = locate()
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        facts = folder.stat()
    except OSError as error:
        raise UsageError(f"cannot keep the names of jobs ({error}); set DPM_DIR") from None
    if facts.st_uid != os.geteuid() or facts.st_mode & 0o022:
        raise UsageError(
            f"{folder} holds the keys of jobs, so it must be yours and nobody else may write to "
            "it: chmod 700 it, or set DPM_DIR"
        )
    return folder


def _make_key(file: Path) -> None:
    """Of several that are made at once, the first counts."""
    import tempfile

    with tempfile.NamedTemporaryFile(dir=file.parent) as draft:  # with mode 0600
        draft.write(os.urandom(sealing.KEY_BYTES))
        draft.flush()
        os.fsync(draft.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, file)


def key_file() -> str:
    """Return the path of the key for ``sealing``, which is made at its first use."""
    file = path().absolute() / _KEY_FILE
    try:
        if not file.exists():
            _make_key(file)
    except OSError as error:
        raise UsageError(f"cannot make the key {file} ({error.strerror}); set DPM_DIR") from None
    return str(file)
