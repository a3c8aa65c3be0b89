"""dpm's own lines on standard error."""

import contextlib
import sys


def say(text: str) -> None:
    """Write in one piece, so that processes' lines do not mix. A closed pipe is no error."""
    with contextlib.suppress(OSError):
        print("dpm: " + text.removesuffix("\n") + "\n", end="", file=sys.stderr, flush=True)
