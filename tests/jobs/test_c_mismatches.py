import pytest


@pytest.mark.parametrize("n", [2, 4])
def test_mismatches(run_c, n):
    assert run_c("tests/c/test_mismatches.c", n=n).stdout == "passed\n"
