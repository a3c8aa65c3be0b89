"""examples/lammps_nvt.py, whose thermostat's state is only in a restart file."""

import numpy as np
import pytest
from example_runs.checks import EXAMPLES, Example, check_resizes, check_resuming, run_with_a_death

NVT = Example("lammps_nvt", 'lmp.command("run', 20, 8, 8, (), lambda it, _: np.array(it), 1e-9)


@pytest.mark.parametrize("check", [check_resizes, check_resuming])
def test_it_gives_the_answer_of_its_plain_form(launcher, check):
    check(launcher, NVT)


def test_it_gives_that_answer_after_a_death(launcher):
    """LAMMPS ignores MPI's errors, so the survivors may need a relaunch."""
    run = run_with_a_death(launcher, NVT)
    assert "recovered in place" in run.stderr or "launching again" in run.stderr
    NVT.check_answer(launcher, run)


@pytest.mark.parametrize("mistake", ["velocity all create 1.0 1 loop geom", "reset_timestep 0"])
def test_a_set_up_that_overwrites_the_restart_is_refused(launcher, mistake):
    source = (EXAMPLES / "lammps_nvt.py").read_text()
    done = launcher.python(source.replace("neigh_modify", f"{mistake}\nneigh_modify"), status=None)
    assert "world.keep_files('atoms') would not restore its state" in done.stderr
