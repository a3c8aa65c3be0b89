"""Where the function's wishes for more members go."""

from dpm import _core


class Steering:
    """Gives them to the core. A launch that can hand over takes those that the core cannot meet."""

    def __init__(self, job: _core.Job) -> None:
        self._job = job

    def resize(self, size: int, wait: bool) -> None:
        """Collective."""
        self._job.resize(size, wait)

    def grow(self, by: int, hosts: str, wait: bool) -> None:
        """Collective."""
        self._job.grow(by, hosts, wait)

    def withdraw(self) -> None:
        """On rank 0, drop any wish that still waits: the members have made a change in place."""

    def decline_handover(self, reason: str) -> None:
        """Collective."""

    def request(self, size: int) -> None:
        """Ask from this member alone."""
        self._job.request_resize(size)

    def seek(self, size: int) -> None:
        """Make a request whose fate ``is_seeking`` follows."""
        self.request(size)

    def is_seeking(self) -> bool:
        """Whether it waits for processes. If not, it is met or refused within two votes."""
        return self._job.awaited_size > 0
