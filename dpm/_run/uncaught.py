"""How a script ends that does not catch what ``dpm.run`` raises: with one report, or one line."""

import contextlib
import functools
import sys
from collections.abc import Callable
from types import TracebackType

from dpm._base import time_limits
from dpm._base.errors import Error, HandedOver, MemberError
from dpm._checkpoint.saver import HAS_SAVED
from dpm._link import link
from dpm._link.messages import Exiting, Terms

_INTERRUPTED_STATUS = 130
_REPORT = "_dpm_report"  # on an error, what to call in place of printing its traceback


@functools.cache
def _install() -> None:
    earlier = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        if (report := vars(error).get(_REPORT)) is None:
            earlier(kind, error, frames)
        else:
            report()

    sys.excepthook = hook


def _pass_on(status: int, rank: int, terms: Terms) -> int:
    """Have ``dpm run`` exit with the status, and return the one for this process.

    At any status but 0, the launcher would print a banner about a failure.
    """
    with contextlib.suppress(Error, OSError):
        if rank == 0:
            link.reach(terms).ask(Exiting(status), time_limits.grace_seconds())
        return 0
    return status


class _Stopped(SystemExit):
    """A script that catches it sees the status. Python itself, as it exits, sees ``pass_on``'s."""

    pass_on: Callable[[], int]

    @property
    def code(self) -> int:  # type: ignore[override]
        return self.args[0] if sys._getframe().f_back else self.pass_on()

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return SystemExit, self.args


def _write(line: str) -> None:
    sys.stderr.write(f"{line}\n")


def _report_interrupt(is_said: bool, rank: int, terms: Terms | None) -> None:
    if rank == 0 and not is_said:
        _write("dpm: interrupted")
    if terms:
        raise SystemExit(_pass_on(_INTERRUPTED_STATUS, rank, terms))


def prepare(error: BaseException, rank: int, terms: Terms | None) -> BaseException:
    """Return the error for that launch rank to raise. ``terms`` are those of any ``dpm run``."""
    report = None
    if isinstance(error, SystemExit):
        if terms and type(error) is not HandedOver and isinstance(error.code, int) and error.code:
            stopped = _Stopped(error.code)
            stopped.pass_on = functools.partial(_pass_on, error.code, rank, terms)
            return stopped
    elif isinstance(error, KeyboardInterrupt):
        report = functools.partial(_report_interrupt, HAS_SAVED in error.args, rank, terms)
    elif rank > 0:
        report = functools.partial(
            _write, f"dpm: launch rank {rank} stops too ({type(error).__name__})"
        )
    elif isinstance(error, MemberError):  # the member that failed has printed its traceback
        first, *rest = str(error).splitlines()
        report = functools.partial(_write, f"dpm.MemberError: {first} {rest[-1]}")
    vars(error)[_REPORT] = report
    _install()
    return error
