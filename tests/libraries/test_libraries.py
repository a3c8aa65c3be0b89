import subprocess
import sys

import numpy as np
import pytest
from example_runs.checks import CHECKS, Example, run_with_a_death


def read_frames(result, folder):
    """Importing a parallel h5py would start MPI in this process."""
    code = "import h5py, numpy; numpy.save('frames', h5py.File('drift.h5')['u'])"
    subprocess.run([sys.executable, "-c", code], cwd=folder, check=True, timeout=60)
    return np.load(folder / "frames.npy")


DT = 0.002
# A member without these would use another solver, and another matrix.
OPTIONS = ("-ksp_type", "cg", "-pc_type", "jacobi", "-ksp_rtol", "1e-13", "-dt", str(DT))
PETSC = Example("petsc_heat", "ksp.solve", 20, 8, 8, OPTIONS, tolerance=1e-10)
SPECTRAL = Example("spectral", "u = fft.backward", 40, 15, 15, tolerance=1e-12)
HDF5 = Example("hdf5_output", "u.update_halo", 100, 8, 40, numbers=read_frames)


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("example", [PETSC, SPECTRAL, HDF5], ids=lambda example: example.name)
def test_it_gives_the_answer_of_its_plain_form(launcher, example, check):
    check(launcher, example)


def test_petsc_solves_the_equation_that_its_options_give(launcher):
    n = 32
    line = 2 * np.eye(n) - np.eye(n, k=1) - np.eye(n, k=-1)
    rates, modes = np.linalg.eigh(line * DT * (n + 1) ** 2)
    y, x = np.mgrid[:n, :n] / n
    first = modes.T @ (100.0 * ((x - 0.3) ** 2 + (y - 0.6) ** 2 < 0.05)) @ modes
    last = first / (1 + rates + rates[:, None]) ** PETSC.steps
    assert PETSC.run(launcher, n=1).result == pytest.approx(modes @ last @ modes.T, abs=1e-9)


def test_the_file_is_whole_after_a_death_while_it_is_open(launcher):
    """Survivors that are still opening the file may need a relaunch."""
    writing = Example("hdf5_output", 'file["u"]', 20, 8, 8, numbers=read_frames)
    run = run_with_a_death(launcher, writing)
    assert "recovered in place" in run.stderr or "launching again" in run.stderr
    writing.check_answer(launcher, run)
