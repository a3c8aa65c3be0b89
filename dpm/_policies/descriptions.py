"""A built-in policy in the form that flags.py gives, from its object and back."""

import time
from typing import Any

from dpm._policies.deadline import Deadline
from dpm._policies.efficiency import Efficiency
from dpm._policies.progress import Policy, Progress


class _DeadlineAt(Deadline):
    """Counts from the start of ``dpm run``, so a script's runs share the time."""

    def __init__(self, seconds: float, sizes: list[int] | None, since: float) -> None:
        super().__init__(seconds, sizes)
        self._since = since

    def _seconds_left(self, progress: Progress) -> float:
        return self._since + self._seconds - time.time()


def describe(policy: Any) -> dict[str, Any] | None:
    """Return None for anything but a built-in policy."""
    if type(policy) not in (Efficiency, Deadline):
        return None
    sizes = {"sizes": policy._sizes and [(size, size, 1) for size in policy._sizes]}
    if isinstance(policy, Efficiency):
        return {"efficiency": policy._at_least, **sizes}
    return {"deadline": policy._seconds, **sizes}


def make_policy(described: dict[str, Any]) -> Policy:
    spans = described["sizes"]
    sizes = spans and [n for first, last, stride in spans for n in range(first, last + 1, stride)]
    if "efficiency" in described:
        return Efficiency(described["efficiency"], sizes)
    if "since" in described:
        return _DeadlineAt(described["deadline"], sizes, described["since"])
    return Deadline(described["deadline"], sizes)
