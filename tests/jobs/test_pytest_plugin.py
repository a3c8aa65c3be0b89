import sys

import pytest

SUITE = """
    import ctypes, pytest
    from mpi4py import MPI

    comm = MPI.COMM_WORLD

    def test_fine():
        assert comm.allreduce(1) == 3

    def test_one_fails():
        print("said by", comm.rank)
        assert comm.rank != 2, "only here"
        if comm.rank == 0:
            comm.recv(source=2)

    def test_all_fail():
        raise OSError("everywhere")

    def test_hangs():
        if comm.rank == 1:
            comm.recv(source=0)

    @pytest.mark.parametrize("turn", [1, 2])
    def test_exits(turn):
        if comm.rank == 1:
            pytest.exit("no input")

    def test_holds_the_lock():
        if comm.rank == 0:
            ctypes.PyDLL(None).sleep(100)
        assert comm.rank != 1, "unheard"
"""


def run_suite(launcher, chosen, status=None, suite=SUITE):
    words = [sys.executable, "-m", "pytest", "-p", "dpm.pytest_plugin", "-q", "--color=no"]
    words += ["--mpi-timeout", 2 if chosen == "hangs" else 60, "-k", chosen]
    done = launcher.run([*words, launcher.write(suite, "test_it.py")], n=3, status=status)
    return done.stdout + done.stderr


def test_a_passing_suite_reports_once(launcher):
    assert run_suite(launcher, "fine", status=0).count("1 passed") == 1


@pytest.mark.parametrize(
    ("chosen", "phrases"),
    [
        ("one_fails", ["rank 2 FAILED", "AssertionError: only", "said by 2", "rank 0 was here"]),
        ("all_fail", ["ranks 0-2 FAILED", "OSError: everywhere"]),
        ("hangs", ["rank 1 HUNG for 2 s", "comm.recv(source=0)", "ranks 0,2 had finished"]),
        ("holds_the_lock", ["rank 1 FAILED", "AssertionError: unheard"]),
    ],
)
def test_a_failure_or_a_hang_on_any_rank_ends_the_run_with_one_report(launcher, chosen, phrases):
    said = run_suite(launcher, chosen)
    assert [said.count(phrase) for phrase in [f"::test_{chosen} =", *phrases]] == [1] * (
        len(phrases) + 1
    ), said


def test_ranks_that_collect_other_tests_are_named(launcher):
    suite = "from mpi4py import MPI\nif MPI.COMM_WORLD.rank != 1:\n    def test_some(): pass"
    assert "rank 1 COLLECTED OTHER TESTS" in run_suite(launcher, "some", suite=suite)


def test_a_rank_that_leaves_the_session_is_named(launcher):
    said = run_suite(launcher, "exits")
    assert "rank 1 LEFT THE SESSION EARLY:\n_pytest.outcomes.Exit: no input" in said
