"""Jobs that must wait for a real clock. `make matrix` runs them."""

from jobs.conftest import launcher  # noqa: F401
