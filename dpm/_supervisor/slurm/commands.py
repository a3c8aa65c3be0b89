"""Running Slurm's commands, and telling a refusal from a controller that does not answer."""

import os
import re
import subprocess
from collections.abc import Sequence

_PATIENCE_SECONDS = 60
# Slurm's own words, at the end of all that it says. A site's filter may say anything before them.
_NO_ANSWER = re.compile(
    r"(unable to contact slurm controller[ ()\w]*|connection (refused|failure|timed out[ \w]*)"
    "|socket timed out on send/recv operation|zero bytes were transmitted or received"
    "|in standby mode(, try a different controller)?|resource temporarily unavailable"
    "|can not be altered now, try again later|closing all communications)$",
    re.IGNORECASE,
)
# These describe the job that we are in, or change what a command lists, cancels or waits for.
_MISLEADING = ("SLURM_", "SLURMD_", "SRUN_", "SQUEUE_", "SINFO_", "SCANCEL_", "SCONTROL_")
_MISLEADING_NAMES = {"SBATCH_ARRAY_INX", "SBATCH_CLUSTERS", "SBATCH_WAIT"}
_WAY_TO_CONTROLLER = {"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT"}


class Refused(Exception):
    """Holds Slurm's own words."""


class Silent(Exception):
    """The controller has not answered. It may still have done what it was asked."""


def environment() -> dict[str, str]:
    kept = {
        name: value
        for name, value in os.environ.items()
        if name in _WAY_TO_CONTROLLER
        or not (name.startswith(_MISLEADING) or name in _MISLEADING_NAMES)
    }
    return kept | {"SLURM_TIME_FORMAT": "%s"}


def run(command: Sequence[str], text: str = "", folder: str | None = None) -> str:
    """Return the command's output, given ``text`` as its input."""
    try:
        done = subprocess.run(
            command,
            input=text,
            capture_output=True,
            errors="surrogateescape",
            cwd=folder,
            env=environment(),
            timeout=_PATIENCE_SECONDS,
            start_new_session=True,  # Ctrl-C is not for it
        )
    except subprocess.TimeoutExpired:
        raise Silent(f"{command[0]} took more than {_PATIENCE_SECONDS} s") from None
    except OSError as error:
        raise Refused(f"cannot run {command[0]}: {error.strerror}") from None
    if done.returncode == 0:
        return done.stdout
    words = "; ".join(done.stderr.strip().splitlines())
    words = words or f"{command[0]} ended with status {done.returncode}"
    raise (Silent if done.returncode < 0 or _NO_ANSWER.search(words) else Refused)(words)
