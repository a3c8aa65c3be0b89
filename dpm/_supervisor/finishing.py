"""The record that a script has finished, in a launch on several hosts.

mpiexec exits with 0 after it has lost a host, or could not start there. So a shell waits for each
launch process, and tells the supervisor if that has exited with 0.
"""

import sys

from dpm._base.errors import Error
from dpm._base.run_options import RUN_OPTIONS
from dpm._link import link
from dpm._link.messages import Finished, Terms

# Launchers signal the whole process group, which the shell outlasts. It dies as the process did.
_SCRIPT = (
    "trap : HUP INT TERM USR2; trap '' USR1; \"$@\"; status=$?; "
    'if [ $status = 0 ]; then trap \'\' INT TERM; exec "$1" "$2" finished; fi; '
    "trap - HUP INT TERM; "
    "case $status in 129|13[0-79]|14[13]) ulimit -c 0; kill -$((status - 128)) $$; esac; "
    "exit $status"
)


def followed(starter: list[str]) -> list[str]:
    """Wrap a command that begins with Python and the starter."""
    return ["/bin/sh", "-c", _SCRIPT, "dpm", *starter]


def report() -> None:
    terms = Terms(*RUN_OPTIONS.terms)
    try:
        link.reach(terms).ask(Finished(), terms.patience_seconds)
    except Error as error:
        sys.exit(f"dpm: the script has finished, but `dpm run` cannot be told: {error}")
