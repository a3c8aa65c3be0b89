"""examples/petsc_ts.py, whose library owns the loop."""

import numpy as np
import pytest
from example_runs.checks import CHECKS, Example


def join(result, folder):
    return np.append(result[1], result[0])


TS = Example("petsc_ts", "if u.sum() > share * n * n or", 174, 20, 20, (), join, 1e-9)


@pytest.mark.parametrize("check", CHECKS)
def test_it_gives_the_answer_of_its_plain_form(launcher, check):
    check(launcher, TS)
