from jobs.conftest import here, launcher  # noqa: F401
