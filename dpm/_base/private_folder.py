"""The folder ``DPM_DIR``, which is the user's alone, and the user's key in it."""

import contextlib
import os

from dpm._base.errors import UsageError

_KEY_FILE = "key"


def locate() -> str:
    return os.environ.get("DPM_DIR") or os.path.expanduser("~/.dpm")


def path() -> str:
    """Make the folder if need be, and check that it is private."""
    folder = locate()
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
        facts = os.stat(folder)
    except OSError as error:
        raise UsageError(f"cannot keep the names of jobs ({error}); set DPM_DIR") from None
    if facts.st_uid != os.geteuid() or facts.st_mode & 0o022:
        raise UsageError(
            f"{folder} holds the keys of jobs, so it must be yours and nobody else may write to "
            "it: chmod 700 it, or set DPM_DIR"
        )
    return folder


def list_files(folder: str, suffix: str) -> dict[str, str]:
    """Return the path of each file with that suffix, by the rest of its name and in that order."""
    names = []
    with contextlib.suppress(OSError):
        names = sorted(name for name in os.listdir(folder) if name.endswith(suffix))
    return {name.removesuffix(suffix): os.path.join(folder, name) for name in names}


def _make_key(file: str) -> None:
    """Of several that are made at once, the first counts."""
    import tempfile

    from dpm._base import sealing

    with tempfile.NamedTemporaryFile(dir=os.path.dirname(file)) as draft:  # with mode 0600
        draft.write(os.urandom(sealing.KEY_BYTES))
        draft.flush()
        os.fsync(draft.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, file)


def key_file() -> str:
    """Return the path of the key for ``sealing``, which is made at its first use."""
    file = os.path.abspath(os.path.join(path(), _KEY_FILE))
    try:
        if not os.path.exists(file):
            _make_key(file)
    except OSError as error:
        raise UsageError(f"cannot make the key {file} ({error.strerror}); set DPM_DIR") from None
    return file
