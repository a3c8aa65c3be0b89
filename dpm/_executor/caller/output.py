"""Showing the workers' output where the caller's streams are not descriptors, as in a notebook."""

import codecs
import contextlib
import contextvars
import os
import select
import sys
import threading

_READ_BYTES = 1 << 20  # more than a pipe holds


class Output:
    def __init__(self) -> None:
        self.write_ends: dict[str, int] = {}
        self._pipes: dict[int, tuple[str, codecs.IncrementalDecoder]] = {}
        self._poller, self._lock = select.poll(), threading.Lock()
        for stream in "stdout", "stderr":
            if getattr(sys, stream) is not getattr(sys, f"__{stream}__"):
                descriptor, self.write_ends[stream] = os.pipe()
                self._pipes[descriptor] = stream, codecs.getincrementaldecoder("utf-8")("replace")
                self._poller.register(descriptor, select.POLLIN)
        self.follow_caller()

    @property
    def descriptors(self) -> list[int]:
        return list(self._pipes)

    def follow_caller(self) -> None:
        """A kernel knows by the context which cell some output belongs to."""
        self._context = contextvars.copy_context()

    def close_write_ends(self) -> None:
        while self.write_ends:
            os.close(self.write_ends.popitem()[1])

    def show(self) -> None:
        """Show all that has been written so far."""
        if not self._pipes:
            return
        with self._lock:
            for descriptor, _ in self._poller.poll(0):
                stream, decoder = self._pipes[descriptor]
                if text := decoder.decode(os.read(descriptor, _READ_BYTES)):
                    with contextlib.suppress(OSError, ValueError):  # the stream has been closed
                        self._context.run(print, text, end="", file=getattr(sys, stream))

    def close(self) -> None:
        self.close_write_ends()
        self.show()
        with self._lock:
            while self._pipes:
                descriptor = self._pipes.popitem()[0]
                self._poller.unregister(descriptor)
                os.close(descriptor)
