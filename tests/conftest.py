"""Every test has a deadline, which also holds inside a blocking MPI call."""

import faulthandler
import os

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

DEADLINE_SECONDS = 120
STDERR = pytest.StashKey[int]()


def pytest_configure(config):
    config.stash[STDERR] = os.dup(2)  # while it is not captured


@pytest.fixture(autouse=True)
def deadline(request):
    faulthandler.dump_traceback_later(
        DEADLINE_SECONDS, exit=True, file=request.config.stash[STDERR]
    )
    yield
    faulthandler.cancel_dump_traceback_later()
