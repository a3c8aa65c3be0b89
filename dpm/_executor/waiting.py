"""How the ranks of a group wait for each other."""

from __future__ import annotations

import math
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mpi4py.MPI import Request

_LONGEST_NAP = 5e-3


def completes(request: Request, seconds: float = math.inf) -> bool:
    """Wait without using a core, and be late by no more than a tenth."""
    started = time.monotonic()
    while not request.Test():
        waited = time.monotonic() - started
        if waited > seconds:
            return False
        time.sleep(min(waited / 10, _LONGEST_NAP))
    return True
