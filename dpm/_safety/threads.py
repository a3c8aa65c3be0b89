"""The threads that a set-up starts, for which Python's exit waits even if their entry is over."""

import contextlib
import threading
from collections.abc import Container, Iterator
from threading import Thread


def holds_up_exit(thread: Thread) -> bool:
    """A pool of concurrent.futures ends its own threads."""
    module = getattr(getattr(thread, "_target", None), "__module__", None) or ""
    is_pools = any(it.startswith("concurrent.") for it in (module, type(thread).__module__))
    return not (thread.daemon or is_pools)


def has_started_any(earlier: Container[Thread]) -> bool:
    return any(holds_up_exit(it) for it in threading.enumerate() if it not in earlier)


class Threads:
    """Tells those of a rehearsal from those that the running entry has."""

    def __init__(self) -> None:
        self._own = {threading.current_thread()}
        self._awaited: list[Thread] = []  # which an exit would have waited for

    def is_real(self) -> bool:
        return threading.current_thread() not in self._own

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """Make the rehearsal's threads daemons, since the code that would end them may not run."""
        start = Thread.start

        def start_as_daemon(thread: Thread) -> None:
            if not self.is_real():
                self._own.add(thread)
                if holds_up_exit(thread) and thread.ident is None:
                    thread.daemon = True
                    self._awaited.append(thread)
            start(thread)

        Thread.start = start_as_daemon  # type: ignore[assignment, method-assign]
        try:
            yield
        finally:
            Thread.start = start  # type: ignore[method-assign]
            self._own.remove(threading.current_thread())  # a log may keep the rehearsal's stream

    def find_endless(self, seconds: float) -> Thread | None:
        for thread in filter(Thread.is_alive, self._awaited):
            thread.join(seconds)
            if thread.is_alive():
                return thread
        return None
