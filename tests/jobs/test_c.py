import pytest


@pytest.mark.parametrize("n", [2, 5])
def test_steps(run_c, n):
    assert run_c("tests/c/test_steps.c", n=n).stdout == "passed\n"
