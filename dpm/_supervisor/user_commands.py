"""The commands that a user gives as a flag's value. They run without a shell."""

import os
import shlex
import shutil

from dpm._base import checks

_SHELL_WORDS = {"|", "||", "&&", ";", ">", ">>", "<", "2>&1", "2>/dev/null"}


def split(command: str, flag: str) -> list[str]:
    words = checks.words(command, flag)
    if found := _SHELL_WORDS.intersection(shlex.split(command, posix=False)):  # keeps quotes
        raise ValueError(
            f"{flag} runs its command without a shell, so `{min(found)}` would be an argument. "
            "Put the command in a script, or within sh -c '...'"
        )
    return [os.path.expanduser(word) for word in words]


def require_program(name: str, advice: str = "") -> None:
    """The advice is for a file that is not executable."""
    if shutil.which(name):
        return
    if not os.path.isfile(name):
        raise ValueError(f"there is no program {name!r}")
    if os.access(name, os.X_OK):
        raise ValueError(f"{name} is not on PATH: write ./{name}")
    raise ValueError(f"{name} is not executable{advice}")
