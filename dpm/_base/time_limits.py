"""The time limits that the environment sets."""

import math
import os

SLOW_STEP_FACTOR = 10  # mean steps, beyond the grace, that a member may take to come back


def _seconds(name: str, default: float) -> float:
    text = os.environ.get(name, str(default))
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise ValueError(f"{name} must be a positive number of seconds, not {text!r}")


def grace_seconds() -> float:
    return _seconds("DPM_GRACE", 10)


def spawn_seconds() -> float:
    return _seconds("DPM_SPAWN_TIMEOUT", 120)  # the core has the same default
