"""A second death, while the job waits for a process to take the place of the first."""

import sys

import pytest
from dpm import _core
from dpm._supervisor import monitor
from support import DPM, needs, without_banner

pytestmark = needs(_core.has_fault_tolerance(), "a way to outlive a death")

# The member of rank 1 dies once, and leaves a list of the pids that the new processes are to kill.
SCRIPT = """
    import ast, os, pathlib, sys, dpm, killer

    victims, size = ast.literal_eval(sys.argv[1])

    def count(world):
        u = world.array("u", 12)
        for step in world.steps(10):
            if world.rank == 1 and step == 5 and not os.path.exists("victims"):
                pids = [v if isinstance(v, str) else world.members[v].pid for v in victims]
                pathlib.Path("victims").write_text(" ".join(map(str, pids)))
                os.kill(os.getpid(), 9)
            u.local += killer.ONE
            world.comm.Barrier()
        return world.size, world.comm.allreduce(u.local.sum())

    if result := dpm.run(count, size=size):
        print(*result)
"""
KILLER = """
    import os, pathlib, time

    ONE, path = 1, pathlib.Path("victims")
    if "OMPI_PARENT_PORT" in os.environ and path.exists() and (pids := path.read_text().split()):
        path.write_text(" ".join(pids[1:]))
        if pids[0] == "error":
            raise ImportError("not on this host")
        os.kill(os.getpid() if pids[0] == "itself" else int(pids[0]), 9)
        time.sleep(1)  # a death that is still unknown at an admission leads to a relaunch
"""


def run(launcher, victims, size=3, is_before_mpi=False, status=0):
    launcher.write(KILLER, "killer.py")
    launcher.write("import killer" * is_before_mpi, "sitecustomize.py")
    words = [*DPM, "run", "--recover", "--relaunches", 0, "-n", size, launcher.write(SCRIPT)]
    env = {"PYTHONPATH": str(launcher.folder)}
    done = launcher.run([*words, (victims, size)], n=None, status=status, env=env)
    assert without_banner(done.stdout) == f"{size} 120.0\n" * (status == 0), done.stderr
    return done.stderr


@pytest.mark.parametrize("is_before_mpi", [False, True])
def test_a_killed_replacement_is_replaced(launcher, is_before_mpi):
    said = run(launcher, ["itself"] * 2, is_before_mpi=is_before_mpi)
    assert said.count("died of signal 9") == 2 and said.count("recovered in place") == 1


def test_the_third_killed_replacement_in_a_row_is_the_last(launcher):
    said = run(launcher, ["itself"] * 4, status=1)
    assert "before it could join the job; giving up" in said
    assert (launcher.folder / "victims").read_text() == "itself"


@pytest.mark.parametrize("killed", [0, 1])
def test_a_replacement_that_raises_is_not_taken_for_a_death(launcher, killed):
    said = run(launcher, ["itself"] * killed + ["error"], status=1)
    assert "ImportError: not on this host" in said and "giving up" not in said


@pytest.mark.parametrize("size", [3, 4])
def test_the_partner_may_die_next(launcher, size):
    said = run(launcher, [2], size)
    assert "rank 1 (pid" in said and "rank 2 (pid" in said and "recovered in place" in said


def test_a_newcomer_whose_owner_dies_leaves_without_a_word(launcher):
    script = """
        import os
        from dpm._base.entry_points import python_command
        from mpi4py import MPI

        program, *words = python_command("dpm._newcomers.newcomer")
        MPI.COMM_SELF.Spawn(program, words).Send(b"", 0)  # a death shows only on a connection
        os.kill(os.getpid(), 9)
    """
    words = ["--oversubscribe", *monitor.FAULT_TOLERANCE, sys.executable, launcher.write(script)]
    done = launcher.run(words, n=1, status=1, env=monitor.SETTINGS | launcher.library_path())
    assert done.stderr == ""
