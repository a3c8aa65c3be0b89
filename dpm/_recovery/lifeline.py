"""What a process tells ``dpm run --recover``, which takes its link's silent end for a death."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
from typing import Any, NoReturn

import mpi4py
from dpm import _core
from dpm._base import entry_points, mpi_library, run_options, time_limits
from dpm._base.errors import Error, SpawnError, is_dpms
from dpm._link import link
from dpm._link.messages import News, Terms
from dpm._recovery import output_holder

# What this process's death would mean: a relaunch, a repair in place, or nothing.
FRAGILE, PROTECTED, HARMLESS = "fragile", "protected", "harmless"

current: Lifeline | None = None


class Lifeline:
    def __init__(self, terms: Terms, is_launched: bool) -> None:
        self.terms, self._link = terms, link.reach(terms, is_launched)
        self.has_lost_processes = False
        self._is_launched = is_launched
        self._is_held = not is_launched  # a newcomer is held from its start
        self._pid, self._parent = os.getpid(), os.getppid()

    def tell(self, **news: Any) -> None:
        with contextlib.suppress(Error):
            self._link.tell(News(news))

    def hold_output(self) -> None:
        """Keep this process's output open past its end: for a host's first, to the launch's end."""
        if self._is_held:
            return
        self._is_held = True
        if output_holder.is_first_on_host():
            output_holder.hold_for_launch(self.terms)
        else:
            output_holder.hold_for_life()

    def end_run(self) -> None:
        self.tell(role=FRAGILE if self._is_launched else HARMLESS, rank=None, has_run=True)

    def note_recovery(self, lost: list[tuple[str, int]]) -> None:
        self.has_lost_processes = True
        self.tell(buried=lost, is_repairing=False)

    def give_up(self, reason: str) -> NoReturn:
        """Ask for a relaunch, and wait for the end."""
        self.tell(give_up=reason)
        with contextlib.suppress(Error):
            self._link.wait_for(_core.SIGNALS)
        os._exit(1)

    def finish(self, status: int) -> None:
        """Report the end, and wait for the others, as MPI_Finalize would.

        An early exit would count as a death. After a failure, it would have the launcher kill the
        others before they have printed their errors, even in a script that has not initialised MPI.
        """
        if os.getpid() != self._pid:
            return
        status = 0 if _core.has_left() else status
        with contextlib.suppress(OSError, ValueError, AttributeError):
            sys.stdout.flush()
        if os.getppid() != self._parent:  # which has lost the output, and may have caused a failure
            self.give_up("a part of the launcher died")
        self.tell(status=status)
        with contextlib.suppress(Error):
            waits = status or _core.tolerates_faults()
            while waits and not self._link.look_for(_core.SIGNALS, 0.01):
                if _core.tolerates_faults() and not mpi_library.load().Is_finalized():
                    mpi_library.load().COMM_SELF.Iprobe()  # a last message may still have to leave
            # Or the launch's end could overtake the news.
            self._link.ask(News({}), time_limits.grace_seconds())


def connect(terms: Terms, is_launched: bool) -> Lifeline:
    global current
    current = current or Lifeline(terms, is_launched)
    return current


def _follows_from_a_death(error: BaseException) -> bool:
    if isinstance(error, SpawnError):
        return _core.was_last_spawn_abandoned()
    return mpi_library.tells_of_a_death(error)


def main() -> None:
    """Run the script as ``python script.py`` would, and report how it ends."""
    lifeline, status = connect(Terms(*run_options.RUN_OPTIONS.terms), is_launched=True), 1
    atexit.register(lambda: lifeline.finish(status))  # so it runs last
    if run_options.RUN_OPTIONS.tolerates_faults:
        mpi4py.rc.finalize = False  # MPI_Finalize would wait for the dead
    del sys.argv[0]
    try:
        entry_points.run_script()
        status = 0
    except SystemExit as exit_:
        status = exit_.code % 256 if isinstance(exit_.code, int) else int(exit_.code is not None)
        raise
    except BaseException as error:
        if _follows_from_a_death(error):
            lifeline.give_up(str(error))
        frames = error.__traceback__
        while frames and is_dpms(frames.tb_frame):
            frames = frames.tb_next
        status = 130 if isinstance(error, KeyboardInterrupt) else 1
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.exit(status)
