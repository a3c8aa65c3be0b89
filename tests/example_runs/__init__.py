import pytest

pytest.register_assert_rewrite("example_runs.checks")
