"""What the documentation of concurrent.futures promises."""

import asyncio
import concurrent.futures as cf
import gc
import os
import sys
import threading
import time
import weakref

import dpm
import pytest
from farm import hold, holders, logged, pids, runs, square
from support import all_gone, wait_for


def occupy(pool, gate):
    busy = [pool.submit(hold, gate, index) for index in range(pool.size)]
    wait_for(lambda: len(holders(gate)) == len(busy))
    return busy


def test_submit_passes_arguments_of_any_name(pool):
    assert isinstance(pool, cf.Executor)
    future = pool.submit(lambda *a, **k: (a, k), 1, [2], fn=3, self=4)
    assert isinstance(future, cf.Future)
    assert future.result() == ((1, [2]), {"fn": 3, "self": 4})
    assert future.exception() is None
    assert pool.submit(pow, 2, 10).result() == 1024
    assert pool.submit("a-b".split, "-").result() == ["a", "b"]


def test_a_future_knows_whether_it_waits_runs_or_is_done(pool, gate, log):
    first, _ = occupy(pool, gate)
    waiting, later = pool.submit(logged, log, 1), pool.submit(logged, log, 2)
    assert (first.running(), first.cancel(), first.done()) == (True, False, False)
    assert (waiting.running(), waiting.cancel(), waiting.cancel()) == (False, True, True)
    assert (waiting.cancelled(), waiting.done(), waiting.running()) == (True, True, False)
    with pytest.raises(cf.CancelledError):
        waiting.result()
    assert cf.wait([waiting], timeout=0).done == {waiting}
    with pytest.raises(cf.TimeoutError):
        later.result(0.01)
    with pytest.raises(cf.TimeoutError):
        later.exception(0.01)
    gate.touch()
    assert (first.result(), later.result(), runs(log)) == (0, 4, [2])
    assert (first.running(), first.cancel(), first.cancelled()) == (False, False, False)


def test_a_task_runs_if_and_only_if_it_was_not_cancelled(pool, log):
    futures = [pool.submit(logged, log, index) for index in range(3000)]
    kept = [index for index, future in enumerate(futures) if index % 3 or not future.cancel()]
    assert not cf.wait(futures, timeout=60).not_done
    assert runs(log) == kept
    assert [futures[index].result() for index in kept] == [index**2 for index in kept]


def test_wait_and_as_completed(pool, gate):
    slow, failing = pool.submit(hold, gate), pool.submit(divmod, 1, 0)
    assert cf.wait([slow, failing], return_when=cf.FIRST_EXCEPTION) == ({failing}, {slow})
    quick = pool.submit(square, 3)
    assert cf.wait([slow, quick], return_when=cf.FIRST_COMPLETED) == ({quick}, {slow})
    with pytest.raises(cf.TimeoutError):
        list(cf.as_completed([slow], timeout=0.01))
    order = cf.as_completed([slow, quick])
    assert next(order) is quick
    gate.touch()
    assert next(order) is slow


def test_a_slow_task_holds_up_none_of_those_that_were_sent_ahead(pool, gate):
    before = [pool.submit(square, index) for index in range(2000)]
    slow = pool.submit(hold, gate)
    after = [pool.submit(square, index) for index in range(2000)]
    assert cf.wait(before + after, timeout=30).not_done == set()
    assert not slow.done()
    gate.touch()
    slow.result()


def test_callbacks_run_in_order_and_may_raise_submit_and_resize(pool, gate, caplog):
    heard, finished = [], cf.Future()
    future = pool.submit(hold, gate, 5)
    future.add_done_callback(lambda it: heard.append(it.result()))
    future.add_done_callback(lambda it: 1 / 0)
    future.add_done_callback(lambda it: pool.resize(2))
    future.add_done_callback(lambda it: finished.set_result(pool.submit(square, 4)))
    future.add_done_callback(lambda it: sys.exit())
    gate.touch()
    assert finished.result(30).result(30) == 16
    future.add_done_callback(lambda it: heard.append(threading.current_thread()))
    assert heard == [5, threading.current_thread()]
    assert "ZeroDivisionError" in caplog.text


def test_an_exception_keeps_its_class_and_brings_its_traceback(pool):
    class Mine(Exception):
        pass

    def inner():
        raise Mine("no luck")

    error = pool.submit(lambda: inner()).exception()
    assert (type(error), error.args) == (Mine, ("no luck",))
    assert 'raise Mine("no luck")' in str(error.__cause__)
    assert "_executor" not in str(error.__cause__)


@pytest.mark.parametrize("kind", [SystemExit, KeyboardInterrupt, StopIteration])
def test_any_exception_is_only_the_tasks(pool, kind):
    def fail():
        raise kind(3)

    before = pids(pool)
    assert type(pool.submit(fail).exception()) is kind
    assert pids(pool) == before


def test_an_exception_that_cannot_travel_still_tells_its_story(pool):
    def fail():
        raise ValueError("locked", threading.Lock())

    with pytest.raises(dpm.MemberError, match="ValueError: \\('locked'"):
        pool.submit(fail).result()


@pytest.mark.parametrize("base", [Exception, KeyError, OSError])
@pytest.mark.parametrize("facts", [(7,), (7, 1e9)])
def test_an_exception_is_not_made_again_from_its_message(pool, base, facts):
    class Diverged(base):
        def __init__(self, *facts):
            super().__init__(f"diverged at {facts}")
            self.facts = facts

    def fail():
        raise Diverged(*facts)

    for error in pool.submit(fail).exception(), pool.submit(lambda x: x, Diverged(*facts)).result():
        assert (type(error), str(error), error.facts) == (Diverged, str(Diverged(*facts)), facts)


class FailsToLoad:
    def __reduce__(self):
        return int, ("not a number",)


@pytest.mark.parametrize(
    ("make", "error"), [(threading.Lock, TypeError), (FailsToLoad, ValueError)]
)
def test_what_cannot_be_pickled_fails_alone(pool, make, error):
    value = make()
    bad = [pool.submit(id, value), pool.submit(lambda: make()), pool.submit(lambda: value)]
    good = pool.submit(square, 2)
    assert [type(future.exception()) for future in bad] == [error] * 3
    assert good.result() == 4


def test_the_variable_that_cannot_be_pickled_is_named(pool):
    with pytest.raises(TypeError, match=r"an executor cannot be pickled.*'pool'"):
        pool.submit(lambda: pool.size).result()


def test_asyncio(pool, gate):
    async def main():
        loop = asyncio.get_running_loop()
        squares = await asyncio.gather(*(loop.run_in_executor(pool, square, n) for n in range(9)))
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(loop.run_in_executor(pool, hold, gate), 0.05)
        return squares

    assert asyncio.run(main()) == [n * n for n in range(9)]


def test_many_threads_share_it(pool):
    def work(start):
        futures = [pool.submit(square, start + n) for n in range(300)]
        return [it.result() for it in futures] + list(pool.map(square, range(start, start + 300)))

    with cf.ThreadPoolExecutor(6) as threads:
        for start, found in enumerate(threads.map(work, range(6))):
            assert found == [n * n for n in range(start, start + 300)] * 2


def test_nothing_keeps_a_finished_task(pool):
    future = pool.submit(set, [1])
    result, kept = weakref.ref(future.result()), weakref.ref(future)
    del future
    wait_for(lambda: result() is kept() is None)


def test_shutdown_waits_for_all_and_then_refuses(here, log):
    with dpm.Executor(2) as pool:
        workers = pids(pool)
        futures = [pool.submit(logged, log, n, 0.01) for n in range(10)]
        results = pool.map(logged, [log] * 90, range(10, 100))
    assert runs(log) == list(range(100))
    assert [it.result(0) for it in futures] + list(results) == [n * n for n in range(100)]
    assert all_gone(workers + here.processes(), within=0)
    assert pool.size == 0
    for use in lambda: pool.submit(id, 1), lambda: pool.map(id, [1]), lambda: pool.resize(1):
        with pytest.raises(RuntimeError, match="after shutdown"):
            use()
    pool.shutdown(cancel_futures=True)


def test_shutdown_can_cancel_what_waits_and_need_not_wait(here, gate, log):
    pool = dpm.Executor(2)
    busy, workers = occupy(pool, gate), pids(pool)
    waiting, results = pool.submit(logged, log, 1), pool.map(logged, [log] * 50, range(50))
    pool.shutdown(wait=False, cancel_futures=True)
    assert waiting.cancelled()
    with pytest.raises(cf.CancelledError):
        next(results)
    gate.touch()
    assert [future.result() for future in busy] == [0, 1]
    assert all_gone(workers)
    assert runs(log) == []


def test_a_forgotten_executor_finishes_its_tasks_and_ends(here):
    pool = dpm.Executor(1)
    workers, future = pids(pool), pool.submit(time.sleep, 0.1)
    del pool
    gc.collect()
    assert future.result() is None
    assert all_gone(workers)


def test_a_script_waits_for_its_tasks_at_exit(launcher):
    script = """
        import time, dpm
        pool = dpm.Executor(1)
        pool.submit(time.sleep, 0.2).add_done_callback(lambda _: print("called back"))
        pool.submit(print, "the last task")
    """
    done = launcher.python(script, n=None)
    assert (sorted(done.stdout.splitlines()), done.stderr) == (["called back", "the last task"], "")


def test_a_failed_initializer_breaks_it(here):
    pool = dpm.Executor(2, initializer=divmod, initargs=(1, 0))
    with pool, pytest.raises(cf.BrokenExecutor, match=r"(?s)initializer failed.*ZeroDivisionError"):
        pool.submit(id, 1).result()


def test_an_initializer_that_crashes_is_a_spawn_error(here):
    with pytest.raises(dpm.SpawnError, match=r"a new worker on .* exited with status 7"):
        dpm.Executor(1, initializer=os._exit, initargs=(7,))


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"max_workers": 0}, ValueError, "max_workers must be at least 1"),
        ({"max_workers": 1.5}, TypeError, "max_workers must be an integer"),
        ({"max_workers": 10**6}, ValueError, "DPM_MAX_SIZE"),
        ({"max_workers": 1, "min_workers": 2}, ValueError, "above max_workers"),
        ({"max_tasks_per_child": 0}, ValueError, "max_tasks_per_child must be at least 1"),
        ({"ranks": 0}, ValueError, "ranks must be at least 1"),
        ({"retries": -1}, ValueError, "retries must be at least 0"),
        ({"initializer": 3}, TypeError, "initializer must be a function"),
        ({"initializer": id, "initargs": [threading.Lock()]}, TypeError, "cannot pickle"),
        ({"hosts": "a b"}, ValueError, "a host is a name"),
        ({"hosts": "elsewhere"}, dpm.UsageError, "DPM_LISTEN"),
        ({"hosts": "localhost", "slurm": True}, ValueError, "Slurm chooses"),
    ],
)
def test_bad_arguments_are_named(here, monkeypatch, options, error, text):
    monkeypatch.setenv("DPM_LISTEN", "off")
    with pytest.raises(error, match=text):
        dpm.Executor(**options)
