"""Runs a subcommand, and turns its outcome into an exit status."""

import gc
import os
import re
import sys

from dpm._base.errors import Error
from dpm._cli import asking


def _carry_out(words: list[str]) -> int:
    """A plain question to a job takes less time than argparse takes to load."""
    match words:
        case ["ps"] | ["ps", "--json"]:
            return asking.ps("--json" in words)
        case ["status", name] | ["status", name, "--json"] if not name.startswith("-"):
            return asking.status(name, "--json" in words)
        case ["resize", name, size] if not name.startswith("-") and re.fullmatch(asking.SIZE, size):
            return asking.resize(name, size)
        case ["run", *_]:
            from dpm._supervisor import reaper_start

            reaper_start.start_early()
    from dpm._cli import commands

    gc.enable()
    return commands.carry_out(words)


def main() -> None:
    try:
        status = _carry_out(sys.argv[1:])
        sys.stdout.flush()
    except (Error, ValueError) as error:
        sys.exit(f"dpm: {error}")
    except KeyboardInterrupt:
        status = asking.INTERRUPTED
    except BrokenPipeError:  # as into `head`
        os._exit(141)
    gc.freeze()  # or the exit would visit every object
    sys.exit(status)
