"""Showing an exception that a member never got to raise, as its ``finally`` did not end."""

import sys

from dpm._base.errors import Unwinding, users_traceback
from dpm._base.stderr import say


class HandledErrors:
    """The exceptions that the calling thread comes to handle. Each is shown at most once."""

    def __init__(self) -> None:
        self._outer = sys.exc_info()[1]  # was being handled before the run began
        self._shown: BaseException | None = None

    def own(self, error: BaseException | None) -> BaseException | None:
        """The program's own exception among ``error`` and its contexts, unless it was shown."""
        while isinstance(error, (Unwinding, GeneratorExit, KeyboardInterrupt)):
            error = error.__context__
        return None if error is self._outer or error is self._shown else error

    def in_thread(self, ident: int) -> BaseException | None:
        found = sys._current_exceptions().get(ident)
        return self.own(found[1] if isinstance(found, tuple) else found)  # a tuple before 3.12

    def show(self, error: BaseException | None, rank: int) -> None:
        if (error := self.own(error)) is not None:
            self._shown = error
            say(
                f"rank {rank} has not finished a `finally`, `except` or `with` block, "
                f"which it entered for this exception:\n{users_traceback(error)}"
            )
