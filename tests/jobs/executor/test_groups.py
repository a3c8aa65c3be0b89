"""Workers that are MPI processes: with ranks=, and those of the user's own launcher."""

import os
import signal

import dpm
import numpy as np
import pytest
from farm import crash, pids
from support import DPM, all_gone, wait_for


def test_groups_run_mpi_programs_and_are_formed_again(here):
    def total(x):
        world = dpm.current_world()
        world.comm.isend("never received", (world.rank + 1) % world.size, tag=x)
        return world.rank, world.size, world.comm.allreduce(x + world.rank)

    def fail_on_one(is_awaited):
        comm = dpm.current_world().comm
        if comm.rank == 1:
            raise KeyError("mine")
        return is_awaited and comm.Barrier()

    with dpm.Executor(1, ranks=2, retries=0) as pool:
        results = pool.map(total, range(200))
        pool.resize(2)
        assert list(results) == [(0, 2, 2 * x + 1) for x in range(200)]
        large = pool.submit(lambda a: dpm.current_world().comm.allreduce(a), np.ones(10**5))
        assert large.result().sum() == 2e5
        for is_awaited in False, True:
            before = pids(pool)
            error = pool.submit(fail_on_one, is_awaited).exception()
            assert (type(error), error.__cause__.rank) == (KeyError, 1)
            assert len(set(before) & set(pids(pool))) == (2 if is_awaited else 4)
        lost = pool.submit(lambda: dpm.current_world().rank and crash())
        assert isinstance(lost.exception(), dpm.MemberLost)
        wait_for(lambda: pool.size == 2)
        before = pids(pool)
        os.kill(before[-1], signal.SIGKILL)
        assert all_gone(before[-2:])
        pool.resize(1)
        assert (len(pids(pool)), pool.submit(total, 1).result()) == (2, (0, 2, 3))


def test_a_lone_worker_has_a_world_too(pool):
    def look():
        world = dpm.current_world()
        return world.rank, world.size, world.comm.allreduce(5)

    assert pool.submit(look).result() == (0, 1, 5)


FARM = """
    import os, sys, time
    import dpm
    from mpi4py import MPI

    def look(_):
        time.sleep(0.02)
        return tuple(dpm.current_world().comm.allgather(MPI.COMM_WORLD.rank))

    for ranks in 1, 2:
        with dpm.Executor(9, ranks=ranks) as pool:
            print(pool.size, sorted(set(pool.map(look, range(20)))))
            size = pool.size
            pool.resize(1)
            print(len(set(pool.map(look, range(5)))))
            for refused in lambda: pool.resize(size + 1), dpm.Executor:
                try:
                    refused()
                except dpm.Error as error:
                    print(type(error).__name__)
            pool.resize(size)
    sys.exit(int(sys.argv[1]))
"""


@pytest.mark.parametrize(("how", "status"), [("mpiexec", 0), ("mpiexec", 3), ("dpm run", 0)])
def test_a_launchers_processes_are_the_workers_and_the_farm_runs_once(launcher, how, status):
    if how == "mpiexec":
        done = launcher.python(FARM, status, n=4, status=status)
    else:
        done = launcher.run([*DPM, "run", "-n", 4, launcher.write(FARM), status], n=None)
    rest = ["1", "SpawnError", "UsageError"]
    assert done.stdout.splitlines()[:8] == ["3 [(1,), (2,), (3,)]", *rest, "1 [(1, 2)]", *rest]
    assert status or done.stderr == ""


def test_a_lone_launched_process_starts_workers_on_all_its_cores(launcher):
    script = """
        import os, dpm
        with dpm.Executor() as pool:
            print(pool.size, len(pool.submit(os.sched_getaffinity, 0).result()))
            print(pool.submit(lambda: dpm.current_world().comm.allreduce(1)).result())
    """
    cores = str(len(os.sched_getaffinity(0)))
    assert launcher.python(script, n=1).stdout.split() == [cores, cores, "1"]


@pytest.mark.parametrize(
    ("code", "text"),
    [
        ("MPI.COMM_WORLD.rank or dpm.Executor()", "every rank must call dpm.Executor()"),
        ("dpm.Executor(ranks=3)", "Launch at least 4"),
        ("dpm.Executor(hosts='localhost')", "hosts= and slurm= have no use"),
        (
            "dpm.Executor(ranks=2).submit(lambda: 1 / (w := dpm.current_world()).rank "
            "and w.comm.Barrier()).result()",
            "ZeroDivisionError",
        ),
    ],
)
def test_mistakes_under_a_launcher_end_the_job_with_their_cause(launcher, code, text):
    limits = {"DPM_GRACE": "1", "DPM_SPAWN_TIMEOUT": "1" if "rank or" in code else "60"}
    script = f"import dpm\nfrom mpi4py import MPI\n{code}"
    assert text in launcher.python(script, n=3, status=None, env=limits).stderr
