"""dpm's own lines on standard error."""

import contextlib
import sys
from collections.abc import Callable

erase_bar: Callable[[], object] | None = None  # set while a progress bar has the last line


def say(text: str) -> None:
    """Write in one piece, so that processes' lines do not mix. A closed pipe is no error."""
    with contextlib.suppress(OSError):
        if erase := erase_bar:
            erase()
        print("dpm: " + text.removesuffix("\n") + "\n", end="", file=sys.stderr, flush=True)
