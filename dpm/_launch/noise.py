"""Keeping Open MPI's remarks about a death out of the output of a job that outlives it."""

import contextlib
import os
import re
import threading

_STARTS = (
    b"NBC_Progress: an error ",
    b"Error in NBC_Start_round() ",
    b"[warn] Epoll ",
)
# The launcher can put another process's output in the middle of such a line, or before the blank
# line that follows it.
_END = b" - aborting the schedule\n"
_FROM_A_PROCESS = re.compile(rb"\[[^\s\]]+:\d+\] pmix_ptl_base: send_msg: write failed: ")


class Filter:
    """Passes all else on at once, even an unfinished line such as a progress bar."""

    def __init__(self) -> None:
        self._held = b""  # an unfinished line that may yet be noise
        self._is_within_line = self._follows_noise = False

    def feed(self, data: bytes) -> bytes:
        passed = []
        lines, self._held = re.findall(rb"[^\n]*\n|[^\n]+", self._held + data), b""
        for line in lines:
            is_whole, is_noise = line.endswith(b"\n"), False
            if not self._is_within_line:
                is_noise = line.startswith(_STARTS) or bool(_FROM_A_PROCESS.match(line))
                is_noise |= self._follows_noise and (line.endswith(_END) or _END.endswith(line))
                if not is_whole and (is_noise or any(it.startswith(line) for it in _STARTS)):
                    self._held = line
                    break
            self._is_within_line, self._follows_noise = not is_whole, is_noise
            passed += [line] * (not is_noise)
        return b"".join(passed)

    def finish(self) -> bytes:
        return b"" if self._held.startswith(_STARTS) else self._held


def _copy(pipe: int) -> None:
    sieve = Filter()
    # If nobody reads any more, the pipe closes, and the launcher finds that out for itself.
    with contextlib.suppress(OSError), open(pipe, "rb", 0) as source, open(os.dup(2), "wb") as out:
        while data := source.read(1 << 16):
            out.write(sieve.feed(data))
            out.flush()
        out.write(sieve.finish())


def start_filtering() -> tuple[int, threading.Thread]:
    """Return a descriptor that leads to standard error, and a thread that lasts as it does."""
    pipe, entrance = os.pipe()
    thread = threading.Thread(target=_copy, args=(pipe,), name="dpm noise", daemon=True)
    thread.start()
    return entrance, thread
