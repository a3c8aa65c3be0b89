"""Importing PETSc, or dolfinx where it is installed, starts PETSc together with other processes."""

import importlib.util

import pytest
from dpm import _core
from support import DPM, needs

LIBRARY = "dolfinx" if importlib.util.find_spec("dolfinx") else "petsc4py.PETSc"
SCRIPT = """
    import os, sys, time, dpm
    from mpi4py import MPI
    {top}

    def add(world):
        {first}
        pids = world.state(pids=set()).pids
        {later}
        from petsc4py import PETSc
        ones = world.own(PETSc.Vec().createMPI(12, comm=world.comm))
        ones.set(1)
        s = world.state(total=0)
        for step in world.steps(8):
            s.total += ones.sum()
            pids.update(world.comm.allgather(os.getpid()))
            if step == 5 and str(world.id) in sys.argv:
                os.kill(os.getpid(), 9)
        deadline = time.monotonic() + 30
        while (alive := sum(os.path.exists(f"/proc/{{it}}") for it in pids)) > world.size:
            assert time.monotonic() < deadline, "a leaver has not exited"
            time.sleep(0.01)
        return s.total, alive

    if result := dpm.run(add, {options}):
        print(*result)
    {end}
"""
PLACES = "top", "first", "later"


def script(options, end="", **lines):
    return SCRIPT.format(**dict.fromkeys(PLACES, "") | lines, options=options, end=end)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("options", "size"),
    [
        ("size=1", 1),
        ("size=1, schedule={2: 2, 4: 4, 6: 3}", 3),
        ("reserve=2, schedule={2: 3, 4: 4}", 4),
        ("schedule={2: 1}, leavers='exit'", 1),
    ],
    ids=["parked", "joiners", "part of a batch", "exit"],
)
def test_the_answer_is_right_and_leavers_exit(launcher, place, options, size):
    done = launcher.python(script(options, **{place: f"import {LIBRARY}"}))
    assert (done.stdout, done.stderr) == (f"96.0 {size}\n", "")


def test_the_function_may_start_it_with_options(launcher):
    start = "import petsc4py; petsc4py.init(['-n', '7'])"
    end = "from petsc4py import PETSc; print(PETSc.Options().getInt('n'))"
    done = launcher.python(script("size=1, schedule={2: 2}", end, later=start))
    assert (sorted(done.stdout.split()), done.stderr) == (["2", "7", "7", "96.0"], "")


def test_a_parked_process_may_import_it_after_the_run(launcher):
    done = launcher.python(script("size=1", f"import {LIBRARY}"))
    assert (done.stdout, done.stderr) == ("96.0 1\n", "")


def test_its_world_is_the_launch_after_a_run_without_it(launcher):
    source = """
        import dpm
        dpm.run(lambda world: None, size=1)
        from petsc4py import PETSc
        assert PETSc.COMM_WORLD.size == 2
    """
    launcher.python(source)


@needs(_core.has_fault_tolerance(), "fault tolerance")
@pytest.mark.parametrize("place", ["top", "later"])
@pytest.mark.parametrize("victim", [1, 2])
def test_the_survivors_of_a_death_end_cleanly(launcher, place, victim):
    path = launcher.write(script("schedule={2: 4}", **{place: f"import {LIBRARY}"}))
    done = launcher.run([*DPM, "run", "--recover", "-n", 2, path, victim], n=None)
    assert "96.0 4\n" in done.stdout and "recovered in place" in done.stderr
    assert "Traceback" not in done.stderr and "MPI error" not in done.stdout + done.stderr
