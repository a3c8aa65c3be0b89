"""initializer= of dpm.run and of Cluster."""

import pytest

LIBRARY = """
    import os

    LEVEL = os.environ.get("LEVEL")  # read once, as PETSc reads its options
"""
SCRIPT = """
    import functools, os, sys, dpm

    MODEL = None

    def start(level):
        global MODEL
        from mpi4py import MPI

        assert MPI.Is_initialized() and "library" not in sys.modules
        os.environ["LEVEL"], MODEL = level, os.getpid()
        with open("calls", "a") as file:
            print(os.getpid(), file=file)

    def work(world):
        import library

        list(world.steps(3))
        return world.comm.gather((library.LEVEL, MODEL == os.getpid()))

    start = functools.partial(start, "set")
    if sys.argv[1] == "cluster":
        with dpm.Cluster(1, initializer=start) as cluster:
            cluster.resize(3)
            cluster.run(work)
            seen = cluster.run(work)
    else:
        seen = dpm.run(work, initializer=start, size=1, schedule={1: 2, 2: 3})
    if seen:
        pids = open("calls").read().split()
        print(seen, len(pids), len(set(pids)))
"""


@pytest.mark.parametrize(("how", "n"), [("run", 2), ("cluster", None)])
def test_it_runs_once_in_every_process_and_its_globals_last(launcher, how, n):
    launcher.write(LIBRARY, "library.py")
    assert launcher.python(SCRIPT, how, n=n).stdout == f"{[('set', True)] * 3} 3 3\n"


def test_it_runs_before_the_function_is_unpickled(launcher):
    launcher.write(LIBRARY, "library.py")
    script = """
        import os, dpm, library

        def work(world):
            return world.comm.gather(library.LEVEL)

        print(dpm.run(work, size=2, initializer=lambda: os.environ.update(LEVEL="set")))
    """
    assert launcher.python(script, n=1).stdout == "[None, 'set']\n"


def test_a_failure_is_reported_with_its_cause(launcher):
    script = """
        import dpm
        from mpi4py import MPI

        def report(call):
            try:
                call()
            except dpm.Error as error:
                if MPI.COMM_WORLD.rank == 0:
                    print(type(error).__name__, "ZeroDivisionError" in str(error))

        def fail_on_rank_one():
            1 / (MPI.COMM_WORLD.rank - 1)

        def fail_if_spawned():
            1 / (MPI.Comm.Get_parent() == MPI.COMM_NULL)

        report(lambda: dpm.run(lambda world: None, initializer=fail_on_rank_one))
        report(lambda: dpm.run(lambda world: None, size=3, initializer=fail_if_spawned))
    """
    assert launcher.python(script).stdout == "MemberError True\nSpawnError True\n"


def test_a_cluster_whose_initializer_fails_does_not_start(launcher):
    script = """
        import dpm

        try:
            dpm.Cluster(1, initializer=lambda: 1 / 0)
        except dpm.MemberError as error:
            print("ZeroDivisionError" in str(error))
    """
    assert launcher.python(script, n=None).stdout == "True\n"


def test_what_it_set_in_an_earlier_run_is_not_sent_to_newcomers(launcher):
    launcher.write("PID = None", "library.py")
    script = """
        import os, dpm, library

        def start():
            library.PID = os.getpid()

        def work(world):
            return world.comm.gather(library.PID == os.getpid())

        print([dpm.run(work, size=size, initializer=start) for size in (1, 2)])
    """
    assert launcher.python(script, n=1).stdout == "[[True], [True, True]]\n"
