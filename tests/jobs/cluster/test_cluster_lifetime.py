"""How a cluster starts, spawns, restarts and ends."""

import concurrent.futures
import ctypes
import json
import os
import signal
import sys
import time

import dpm
import pytest
from support import all_gone, have_left, needs_to_outlive_a_lost_spawn, only_on_mpich, wait_for


@pytest.fixture
def cluster(here, monkeypatch):
    monkeypatch.setenv("DPM_GRACE", "1")
    with dpm.Cluster(2) as made:
        made.execute("import os, time; pid = os.getpid()", setup=True)
        yield made


def assert_restarted(cluster, old_pids):
    assert all_gone(old_pids, within=0)
    assert cluster.run(lambda world: world.comm.allreduce(1)) == cluster.size == len(old_pids)
    assert not set(cluster["pid"]) & set(old_pids)  # the set-up code has run again


def test_spawned_members_catch_up_and_exit_and_the_shell_resizes_too(cluster, here):
    cluster["n"] = 9
    cluster.execute("u = world.array('u', n, init=range)", setup=True)
    assert "2 -> 3 members" in here.dpm("resize", "cluster", 3)
    assert [block.tolist() for block in cluster["u.local"]] == [[0, 1, 2], [3, 4, 5], [6, 7, 8]]
    pids = cluster["pid"]
    assert [
        m["pid"] for m in json.loads(here.dpm("status", "cluster", "--json"))["members"]
    ] == pids
    cluster.execute("leaked = world.comm.Dup(), world.comm.Create_cart([3])")
    cluster.resize(1)
    assert have_left(pids[2:]) and cluster["u.counts"] == [[9]]


@only_on_mpich
def test_a_spawn_that_fails_before_mpi_init_restarts_the_members(here, monkeypatch):
    hook = "import os\nif os.path.exists('flag'):\n    os.remove('flag')\n    os._exit(3)"
    monkeypatch.setenv("PYTHONPATH", str(here.write(hook, "site/sitecustomize.py").parent))
    with dpm.Cluster(1) as cluster:
        cluster.execute("import os; pid = os.getpid()", setup=True)
        pids = cluster["pid"]
        here.write("", "flag")
        with pytest.raises(dpm.MemberLost):
            cluster.resize(2)
        assert_restarted(cluster, pids)


@needs_to_outlive_a_lost_spawn
def test_a_spawn_that_fails_or_hangs_leaves_the_cluster_as_it_was(here, monkeypatch):
    flag = here.folder / "sabotage.py"
    hook = f"import os, time\nif os.path.exists({str(flag)!r}): exec(open({str(flag)!r}).read())"
    monkeypatch.setenv("PYTHONPATH", str(here.write(hook, "site/sitecustomize.py").parent))
    monkeypatch.setenv("DPM_SPAWN_TIMEOUT", "6")
    with dpm.Cluster(1) as cluster, concurrent.futures.ThreadPoolExecutor() as threads:
        cluster["kept"] = 1
        flag.write_text("os._exit(3)")
        with pytest.raises(dpm.SpawnError, match=f"{sys.executable}' exited with status 3"):
            cluster.resize(2)
        flag.write_text("open('asleep', 'w'); time.sleep(100)")
        resizing = threads.submit(cluster.resize, 2)
        wait_for((here.folder / "asleep").exists)
        cluster.interrupt()
        assert "within 6 s" in str(resizing.exception())
        flag.unlink()
        cluster.resize(2)
        assert cluster["kept"] == [1, 1]


def test_a_deadlock_after_an_error_restarts_the_members(cluster, capsys):
    pids = cluster["pid"]
    with pytest.raises(dpm.MemberError) as caught:
        cluster.execute("assert world.rank == 0\nworld.comm.Barrier()")
    assert caught.value.rank == 1
    assert "AssertionError" in str(caught.value) and "restarted" in str(caught.value)
    assert "world.comm.Barrier()" in capsys.readouterr().err
    assert_restarted(cluster, pids)


def test_an_error_stops_members_that_are_only_busy_and_a_second_interrupt_restarts(cluster, here):
    pids = cluster["pid"]
    with pytest.raises(dpm.MemberError, match=r"AssertionError$"):
        cluster.execute("assert world.rank == 0\ntime.sleep(100)")
    assert cluster["pid"] == pids

    def stuck(world):
        (here.folder / f"stuck{world.rank}").touch()
        if world.rank == 0:
            world.comm.recv()

    future, queued = cluster.submit(stuck), cluster.submit(stuck)
    wait_for((here.folder / "stuck0").exists)
    cluster.interrupt()
    assert not concurrent.futures.wait([future], timeout=2.5).done  # well past DPM_GRACE
    cluster.interrupt()
    assert "restarted" in str(future.exception()) and "did not run" in str(queued.exception())
    assert_restarted(cluster, pids)


def test_a_crash_is_reported_even_if_it_comes_between_commands(cluster, capsys):
    pids = cluster["pid"]

    def crash(world):
        if world.rank == 1:
            ctypes.string_at(0)
        world.comm.Barrier()

    with pytest.raises(dpm.MemberLost, match=rf"rank 1 \(pid {pids[1]} .* died.*restarted"):
        cluster.run(crash)
    assert "in crash" in capsys.readouterr().err
    assert_restarted(cluster, pids)

    pids = cluster["pid"]
    os.kill(pids[0], signal.SIGKILL)
    assert all_gone(pids)
    with pytest.raises(dpm.MemberLost, match="rank 0"):
        cluster["pid"]
    assert_restarted(cluster, pids)


@pytest.mark.parametrize("size", [1, 3])
def test_a_restart_keeps_the_size_that_a_running_job_has_reached(cluster, here, size):
    def job(world):
        for _ in world.steps():
            (here.folder / "stepping").touch()
            time.sleep(0.01)

    future = cluster.submit(job)
    wait_for((here.folder / "stepping").exists)
    cluster.resize(size)
    assert future.running()
    cluster.restart()
    assert cluster["world.size"] == [size] * size


def test_closing_stops_a_job_and_refuses_more(cluster):
    future = cluster.submit(lambda world: [time.sleep(0.01) for _ in world.steps()])
    cluster.close()
    assert isinstance(future.exception(), concurrent.futures.CancelledError)
    for act in (lambda: cluster.execute("1"), lambda: cluster.resize(3)):
        with pytest.raises(dpm.UsageError, match="closed"):
            act()


def test_a_launch_that_fails_gives_the_launchers_words(here, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(here.write("1 / 0", "broken/numpy.py").parent))
    with pytest.raises(dpm.SpawnError, match="ZeroDivisionError"):
        dpm.Cluster(1)
    assert not here.traces()


SCRIPT = """
    from mpi4py import MPI
    import sys
    sys.modules["IPython"] = sys.modules["matplotlib"] = None  # as if they were not installed
    import dpm

    class Point:
        def scaled(self):
            return FACTOR * self.x

    def make(world):
        point = Point()
        point.x = world.comm.allreduce(1, MPI.SUM)
        return world.comm.allgather(point)[1]

    FACTOR = 1
    point = dpm.Cluster(2).run(make)
    FACTOR = 10
    print(type(point) is Point, point.scaled())
"""


@pytest.mark.parametrize("n", [None, 1])
def test_it_works_from_a_process_that_has_initialised_mpi(launcher, n):
    """Without the library path, mpi4py may even load another MPI than dpm's."""
    env = {"OMPI_MCA_btl": "self,tcp", "OMPI_MCA_btl_tcp_if_include": "lo"}
    env |= launcher.library_path() if n or not os.path.exists("/usr/bin/mpiexec") else {}
    assert launcher.python(SCRIPT, n=n, env=env).stdout == "True 20\n"


def test_killing_the_caller_ends_members_that_cannot_listen(launcher):
    script = """
        import ctypes, dpm

        def hold_the_lock(world):
            print("holding")
            ctypes.PyDLL(None).sleep(100)

        dpm.Cluster(2, reserve=1).run(hold_the_lock)
    """
    caller = launcher.start([sys.executable, launcher.write(script)])
    assert "holding" in caller.stdout.readline()
    caller.kill()
    launcher.finish(caller, status=-signal.SIGKILL)
    assert "cluster" not in launcher.dpm("ps")
