"""Resizes, deaths and interrupts."""

import concurrent.futures as cf
import functools
import json
import os
import random
import signal
import sys
import time

import dpm
import psutil
import pytest
from farm import crash, draw, hold, holders, logged, manager_of, pids, runs, square, status
from support import all_gone, wait_for


def test_resizes_lose_no_task_and_repeat_none(here, log):
    chance = random.Random(1)
    with dpm.Executor(2) as pool, cf.ThreadPoolExecutor(3) as threads:
        futures = [pool.submit(logged, log, n, 0.002) for n in range(500)]
        results = pool.map(functools.partial(logged, log, seconds=2e-4), range(500, 5000))
        list(threads.map(pool.resize, [chance.randint(1, 6) for _ in range(30)]))
        for size in 5, 1, 3:
            before = set(pids(pool))
            pool.resize(size)
            assert pool.size == size
            assert all_gone(before - set(pids(pool)), within=0)
        assert [it.result() for it in futures] + list(results) == [n * n for n in range(5000)]
    assert runs(log) == list(range(5000))


def test_a_sweep_is_exact_through_50_resizes_and_20_kills(here):
    chance, futures, maps = random.Random(2), [], []
    with dpm.Executor(3, retries=20) as pool:
        for turn in range(50):
            futures += [pool.submit(draw, n) for n in range(50 * turn, 50 * turn + 50)]
            maps.append(pool.map(draw, range(100 * turn, 100 * turn + 100)))
            if turn % 5 < 2:
                os.kill(chance.choice(pids(pool)), signal.SIGKILL)
            pool.resize(chance.choice([n for n in range(1, 7) if n != pool.size]))
        serial = [random.Random(n).random() for n in range(5000)]
        assert [future.result() for future in futures] == serial[:2500]
        assert [value for results in maps for value in results] == serial


def test_a_worker_that_is_to_leave_finishes_its_task(here, gate):
    with dpm.Executor(2) as pool, cf.ThreadPoolExecutor(1) as thread:
        futures = [pool.submit(hold, gate, n) for n in range(2)]
        wait_for(lambda: len(holders(gate)) == 2)
        resize = thread.submit(pool.resize, 1)
        wait_for(
            lambda: sorted(it["state"] for it in status(pool)["members"]) == ["busy", "leaving"]
        )
        assert not resize.done()
        gate.touch()
        resize.result()
        assert ([it.result() for it in futures], pool.size, len(holders(gate))) == ([0, 1], 1, 2)


def test_with_min_workers_it_follows_its_queue(here, gate):
    with dpm.Executor(4, min_workers=0) as pool:
        assert pool.size == 0
        assert pool.submit(square, 2).result() == 4
        assert pool.size == 1
        futures = [pool.submit(hold, gate) for _ in range(9)]
        wait_for(lambda: len(holders(gate)) == 4 == pool.size)
        gate.touch()
        cf.wait(futures)
        assert all_gone(holders(gate))
        assert list(pool.map(square, range(3))) == [0, 1, 4]


def test_a_death_costs_one_task_a_retry(here, gate, log):
    with dpm.Executor(1, retries=1) as pool:
        first = pool.submit(hold, gate, "again")
        others = [pool.submit(logged, log, n) for n in range(50)]
        os.kill(wait_for(lambda: holders(gate))[0], signal.SIGKILL)
        wait_for(lambda: len(holders(gate)) == 2)
        assert not first.cancel()
        gate.touch()
        assert first.result() == "again"
        cf.wait(others)
    assert runs(log) == list(range(50))


@pytest.mark.parametrize("retries", [0, 2])
def test_a_task_that_always_crashes_fails_alone(here, log, retries):
    with dpm.Executor(2, retries=retries) as pool:
        futures = [pool.submit(crash, log) if n == 500 else pool.submit(abs, n) for n in range(999)]
        with pytest.raises(dpm.MemberLost, match="was killed by SIGKILL in this task"):
            futures.pop(500).result()
        assert [future.result() for future in futures] == [*range(500), *range(501, 999)]
        assert len(runs(log)) == 1 + retries
        log.unlink()
        with pytest.raises(dpm.MemberLost):
            list(pool.map(lambda n: n == 500 and crash(log), range(999)))
        assert len(runs(log)) == 1 + retries
        wait_for(lambda: pool.size == 2)


def test_a_dead_workers_children_neither_hide_its_death_nor_outlive_it(here):
    def leave_a_child():
        if os.fork() == 0:
            time.sleep(600)
        crash()

    with dpm.Executor(1, retries=0) as pool:
        before = len(here.processes())
        assert isinstance(pool.submit(leave_a_child).exception(), dpm.MemberLost)
        wait_for(lambda: pool.size == 1 and len(here.processes()) == before)


def test_it_outlives_a_foreman_and_reports_the_loss_of_its_manager(here, gate):
    with dpm.Executor(2) as pool:
        future = pool.submit(hold, gate)
        psutil.Process(wait_for(lambda: holders(gate))[0]).parent().kill()
        wait_for(lambda: len(holders(gate)) == 2)
        results = pool.map(hold, [gate] * 50)
        manager_of(pool).kill()
        for use in future.result, lambda: next(results), lambda: pool.submit(id, 1):
            with pytest.raises(cf.BrokenExecutor, match="manager ended"):
                use()


def test_the_callers_descriptors_do_not_grow_with_the_workers(here):
    before = psutil.Process().num_fds()
    with dpm.Executor(1) as pool:
        with_one = psutil.Process().num_fds()
        pool.resize(16)
        assert psutil.Process().num_fds() == with_one
        pool.resize(1)
        level = manager_of(pool).num_fds()
        for size in [8, 1] * 3:
            pool.resize(size)
        wait_for(lambda: manager_of(pool).num_fds() <= level)
    assert psutil.Process().num_fds() == before


def test_a_fork_of_the_caller_cannot_disturb_it(launcher):
    script = """
        import os, sys, dpm
        with dpm.Executor(1) as pool:
            if os.fork() == 0:
                try:
                    pool.submit(id, 1)
                except dpm.UsageError as error:
                    print(error, flush=True)
                sys.exit()
            os.wait()
            print(pool.submit(abs, -2).result())
    """
    lines = launcher.python(script, n=None).stdout.splitlines()
    assert lines == ["an executor cannot be used in a fork of the process that made it", "2"]


SWEEP = """
    import dpm, farm
    with dpm.Executor(2) as pool:
        list(pool.map(abs, range(3)))
        print(sum(pool.map(farm.hold, ["gate"] * 50, range(50))))
"""


def start_sweep(launcher, source=SWEEP):
    job = launcher.start([sys.executable, launcher.write(source, "sweep.py")])
    wait_for(lambda: len(holders(launcher.folder / "gate")) == 2)
    return job


def test_the_shell_shows_its_queue_and_resizes_it(launcher):
    def facts():
        return json.loads(launcher.dpm("status", "sweep", "--json"))

    job = start_sweep(launcher)
    wait_for(lambda: facts()["queue"] == {"waiting": 48, "running": 2, "done": 3})
    assert launcher.dpm("resize", "sweep", 3) == "sweep: 2 -> 3 workers\n"
    text = launcher.dpm("status", "sweep")
    assert "sweep: 3 workers, up 0:00:" in text
    assert text.count(" busy ") == 3
    assert "47 waiting, 3 running, 3 done" in launcher.dpm("ps")
    assert "leave it no host" in launcher.dpm("resize", "sweep", "--drain=localhost", status=1)
    assert facts()["pid"] == job.pid
    (launcher.folder / "gate").touch()
    assert launcher.finish(job).stdout == "1225\n"
    assert launcher.dpm("status", "sweep").startswith("sweep: finished")


def test_dpm_stop_ends_it(launcher):
    job = start_sweep(launcher)
    launcher.dpm("stop", "sweep")
    assert "BrokenExecutor: the executor was ended by `dpm stop`" in launcher.finish(job, 1).stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("form", ["with", "bare"])
def test_no_worker_outlives_its_caller(launcher, number, form):
    bare = """
        import dpm, farm
        pool = dpm.Executor(2)
        [future.result() for future in [pool.submit(farm.hold, "gate") for _ in range(9)]]
    """
    job = start_sweep(launcher, SWEEP if form == "with" else bare)
    os.killpg(job.pid, number)
    assert launcher.finish(job, -number).stderr.count("Traceback") == (number == signal.SIGINT)
    assert not launcher.traces()
