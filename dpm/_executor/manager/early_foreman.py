"""The manager's handle on the foreman that it has forked as it began."""

import contextlib
import os
import signal


class EarlyForeman:
    """It has what the manager needs of a Popen."""

    def __init__(self, pid: int, pipe: int) -> None:
        self._pid, self._pipe = pid, pipe
        self._status: int | None = None

    def begin(self, introduction: str) -> None:
        with contextlib.suppress(BrokenPipeError), open(self._pipe, "w") as pipe:
            pipe.write(introduction)

    def poll(self, options: int = os.WNOHANG) -> int | None:
        if self._status is None and (ended := os.waitpid(self._pid, options))[0]:
            self._status = os.waitstatus_to_exitcode(ended[1])
        return self._status

    def terminate(self) -> None:
        if self._status is None:
            os.kill(self._pid, signal.SIGTERM)
