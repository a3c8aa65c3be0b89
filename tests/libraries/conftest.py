"""Each of these tests needs some library. `make libraries` runs them where that is installed."""

from jobs.conftest import launcher  # noqa: F401
