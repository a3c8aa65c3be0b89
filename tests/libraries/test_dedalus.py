"""These need DPM_MPI=dedalus."""

import subprocess
import sys

import numpy as np
import pytest
from example_runs.checks import CHECKS, EXAMPLES, Example

READ = """
import glob, h5py, numpy
files = [h5py.File(it) for it in sorted(glob.glob("frames/*.h5"))]
keys = "tasks/T", "scales/sim_time", "scales/iteration", "scales/write_number"
numpy.save("written", numpy.concatenate([it[key][:].ravel() for it in files for key in keys]))
"""


def with_frames(result, folder):
    """Importing a parallel h5py would start MPI in this process."""
    subprocess.run([sys.executable, "-c", READ], cwd=folder, check=True, timeout=60)
    written = np.load(folder / "written.npy")
    assert len(written) == 14 * (24 * 12 + 3)
    return np.append(result, written)


CONVECTION = Example(
    "dedalus_convection", "solver.step(", 40, 15, 15, numbers=with_frames, tolerance=1e-12
)


@pytest.fixture(autouse=True)
def quiet(launcher):
    """Dedalus would log times, and warn of threads."""
    (launcher.folder / "dedalus.cfg").write_text("[logging]\nstdout_level = error\n")


@pytest.mark.parametrize("check", CHECKS)
def test_it_gives_the_answer_and_the_files_of_its_plain_form(launcher, check):
    check(launcher, CONVECTION)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (', mode="append"', "", "frames/frames_s1.h5"),
        ('world.keep("solver", solver)', "pass", "which is not declared"),
        ("    for _ in world", '    heat["g"] *= 2\n    for _ in world', "solver.state[0]"),
        ("    for _ in world", "    d3.CFL(solver, 1)\n    for _ in world", "after making all"),
    ],
)
def test_a_port_that_would_lose_something_is_refused(launcher, old, new, words):
    text = (EXAMPLES / "dedalus_convection.py").read_text()
    assert old in text
    done = launcher.python(launcher.write(text.replace(old, new), "port.py"), n=2, status=1)
    assert words in done.stderr and "amplitude" not in done.stdout


def test_a_ball_with_a_vector_field_and_a_two_dimensional_mesh(launcher):
    """There, the subsystems of one subproblem are on several members."""
    script = """
        import dedalus.public as d3, dpm, numpy as np

        def diffuse(world, scheme):
            coords = d3.SphericalCoordinates("phi", "theta", "r")
            mesh = (2, 2) if world.size == 4 else None
            dist = d3.Distributor(coords, dtype=np.float64, comm=world.comm, mesh=mesh)
            ball = d3.BallBasis(coords, (8, 8, 6), dtype=np.float64, dealias=1.5)
            u, tau = (dist.VectorField(coords, bases=it) for it in (ball, ball.surface))
            lift = lambda it: d3.Lift(it, ball, -1)
            problem = d3.IVP([u, tau], namespace=locals())
            problem.add_equation("dt(u) - lap(u) / 10 + lift(tau) = -u @ grad(u)")
            problem.add_equation("u(r=1) = 0")
            solver = problem.build_solver(scheme)
            u.fill_random("g", seed=1, distribution="normal")
            u.low_pass_filter(scales=0.5)
            world.keep("solver", solver)
            for step in world.steps(9):
                solver.step(0.01 + step / 1000)
            solver.log_stats()
            return u.gather_data(layout="g")

        for scheme in "CNAB2", "RK222":
            fixed = dpm.run(diffuse, scheme, size=1)
            changed = dpm.run(diffuse, scheme, size=2, schedule={3: 4, 6: 1})
            if fixed is not None:
                print(abs(fixed - changed).max() / abs(fixed).max())
    """
    errors = launcher.python(script, n=4).stdout.split()
    assert len(errors) == 2 and max(map(float, errors)) < 1e-12


def test_a_forcing_a_mean_and_settings_that_the_steps_change(launcher):
    script = """
        import dedalus.public as d3, dpm, numpy as np

        def force(world):
            coords = d3.CartesianCoordinates("x", "y")
            dist = d3.Distributor(coords, dtype=np.float64, comm=world.comm)
            bases = [d3.RealFourier(it, 8, (0, 2 * np.pi), dealias=1.5) for it in coords.coords]
            u, forcing, mean = (dist.Field(bases=bases) for _ in range(3))
            problem = d3.IVP([u], namespace=locals())
            problem.add_equation("dt(u) - lap(u) / 10 = forcing - u * u")
            solver, energy = problem.build_solver(d3.SBDF2), d3.integ(u * u)
            x, y = dist.local_grids(*bases)
            u["g"] = np.sin(x) * np.cos(y) + 0.3
            limit = d3.CFL(solver, initial_dt=0.01, max_dt=0.01)
            limit.add_frequency(abs(u))
            mean.change_scales(1.5)
            world.keep("solver", solver)
            world.keep("mean", mean)
            s = world.state(found=[])
            for step in world.steps(12):
                s.found.append(world.comm.allreduce(u["g"].size))
                solver.step(limit.compute_timestep())
                s.found.append(energy.evaluate().allgather_data("g").sum())
                u.change_scales(1.5)
                mean["g"] += abs(u["g"])
                if step == 1:
                    limit.max_dt, forcing["g"] = 0.1, 1
            return np.append(mean.allgather_data("g"), s.found)

        fixed, changed = dpm.run(force), dpm.run(force, schedule={3: 1, 7: 2})
        if fixed is not None:
            print(abs(fixed - changed).max())
    """
    assert float(launcher.python(script).stdout) < 1e-11
