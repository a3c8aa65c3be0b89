"""examples/petsc_ts.py, whose library owns the loop."""

import numpy as np
import pytest
from example_runs.checks import CHECKS, EXAMPLES, Example


def join(result, folder):
    return np.append(result[1], result[0])


TS = Example("petsc_ts", "if u.sum() > share * n * n or", 174, 20, 20, (), join, 1e-9)


@pytest.mark.parametrize("check", CHECKS)
def test_it_gives_the_answer_of_its_plain_form(launcher, check):
    check(launcher, TS)


@pytest.mark.parametrize(("more", "status"), [("", 1), ('; world.scratch("ts")', 0)])
def test_a_multistep_method_is_refused_unless_it_may_start_again(launcher, more, status):
    text = (EXAMPLES / "petsc_ts.py").read_text().replace("{20: 4, 50: 3}", "{20: 1}")
    script = launcher.write(text.replace('ts.setType("rk")', f'ts.setType("bdf"){more}'))
    done = launcher.python(script, "-snes_mf", status=status)
    assert ("'bdf' needs its earlier steps" in done.stderr) == bool(status)


def test_a_time_span_is_refused(launcher):
    text = (EXAMPLES / "petsc_ts.py").read_text()
    text = text.replace("ts.setMaxTime(1e6)", "ts.setTimeSpan([0, 1, 1e6])")
    script = launcher.write(text.replace("STEPOVER", "MATCHSTEP"))
    assert "has a time span" in launcher.python(script, status=1).stderr
