"""One report of an error that every caller of ``dpm.run`` gets and none catches."""

import functools
import sys
from types import TracebackType

from dpm._base.errors import MemberError

_LINE = "_dpm_line"


@functools.cache
def _install() -> None:
    earlier = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        if (line := vars(error).get(_LINE)) is None:
            earlier(kind, error, frames)
        else:
            sys.stderr.write(f"{line}\n")

    sys.excepthook = hook


def report_once(error: BaseException, rank: int) -> None:
    """The member that failed has printed its traceback. Rank 0 prints any other error's."""
    if rank > 0:
        vars(error)[_LINE] = f"dpm: launch rank {rank} stops too ({type(error).__name__})"
    elif isinstance(error, MemberError):
        first, *rest = str(error).splitlines()
        vars(error)[_LINE] = f"dpm.MemberError: {first} {rest[-1]}"
    _install()
