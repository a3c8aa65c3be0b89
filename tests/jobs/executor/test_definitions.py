"""What a task sees of its caller, and how often that is sent."""

import os

import dpm
import numpy as np
import psutil
import pytest
from farm import hold, manager_of, pids
from support import wait_for


def test_a_script_needs_no_guard_and_each_task_sees_the_values_from_its_submit(launcher):
    launcher.write("LEVEL, TABLE = 0, {'k': 0}", "config.py")
    script = """
        import dataclasses, enum, time
        import dpm, numpy as np
        import config
        print("top level")

        class Colour(enum.Enum):
            RED = 1

        @dataclasses.dataclass
        class Point:
            x: int
            scale = 1
            def size(self):
                return self.x * self.scale * SHIFT

        def helper():
            return SHIFT, OPTIONS["n"], config.LEVEL

        def look(point):
            time.sleep(0.01)
            return *helper(), point.size(), Point(2), Colour.RED

        SHIFT, OPTIONS, DATA, futures = 0, {}, np.zeros(10**5), []
        with dpm.Executor(2) as pool:
            for n in range(5):
                SHIFT, OPTIONS["n"], config.LEVEL, Point.scale = n, n + 1, n + 2, 10 * n
                futures.append(pool.submit(look, Point(1)))
            for n, future in enumerate(futures):
                assert future.result() == (n, n + 1, n + 2, 10 * n * n, Point(2), Colour.RED)
            SHIFT = 7
            assert futures[0].result()[4].size() == 2 * 40 * 7  # the class is still our own
            total = lambda *_: DATA.sum() + config.TABLE["k"]
            for n in range(3):
                DATA[5], config.TABLE["k"] = n, 10 * n
                assert pool.submit(total).result() == 11 * n
                DATA[5] += 1
                assert list(pool.map(total, range(3))) == [11 * n + 1] * 3
    """
    done = launcher.python(script, n=None)
    assert (done.stdout, done.stderr) == ("top level\n", "")


def test_what_the_initializer_sets_or_fills_is_seen_by_every_function(launcher):
    script = """
        import os, threading, dpm
        MODEL, CACHE, SCALE = None, {}, 1

        def load(name):
            global MODEL
            MODEL = name * SCALE
            CACHE.update(pid=os.getpid(), lock=threading.Lock())

        with dpm.Executor(1, initializer=load, initargs=("m",)) as pool:
            pool.resize(3)
            SCALE = 2
            print(set(pool.map(lambda _: (MODEL, CACHE["pid"] == os.getpid(), SCALE), range(99))))
    """
    assert launcher.python(script, n=None).stdout == "{('m', True, 2)}\n"


class Counted:
    """Notes each time that it is unpickled."""

    def __init__(self, log):
        self.log, self.ballast = log, bytes(10**5)

    def __setstate__(self, state):
        vars(self).update(state)
        with open(self.log, "a") as file:
            file.write(f"{os.getpid()}\n")

    def __call__(self, x):
        return x


def test_a_function_and_its_globals_go_to_each_worker_once(pool, log):
    model = Counted(log)

    def use(x):
        return model(x)

    for _ in range(3):
        assert [it.result() for it in [pool.submit(use, n) for n in range(50)]] == list(range(50))
        assert list(pool.map(use, range(50))) == list(range(50))
    assert sorted(log.read_text().split()) == sorted(set(log.read_text().split()))
    log.unlink()
    for _ in range(3):
        assert list(pool.map(model, range(50))) == list(range(50))
    assert sorted(log.read_text().split()) == sorted(set(log.read_text().split()))


def test_functions_share_a_large_array_and_old_ones_are_dropped(here):
    def resident():
        return sum(psutil.Process(pid).memory_info().rss for pid in watched)

    with dpm.Executor(1) as pool:
        watched, table = [*pids(pool), manager_of(pool).pid], np.ones(10**6)
        places = [pool.submit(lambda n=n: (table.ctypes.data, n)) for n in range(20)]
        assert len({future.result()[0] for future in places}) == 1
        before = resident()
        for n in range(60):
            assert pool.submit(lambda own=np.full(10**6, n): own[0]).result() == n  # noqa: B008
        assert resident() - before < 200e6  # of 960 MB


@pytest.mark.parametrize(
    "array",
    [
        np.arange(10**5),
        np.arange(10**5).reshape(100, -1).T,
        np.arange(10**5)[::2],
        np.arange(10**5).astype("M8[s]"),
        np.ones(10**4, "i1,f8"),
        np.ma.masked_less(np.arange(10**5), 9),
        np.array([None] * 10**4),
    ],
)
def test_arrays_arrive_equal_aligned_and_writable(pool, array):
    def turn(a, odd, b):
        assert a.flags.writeable and b.flags.writeable and b.flags.aligned
        return odd, a, b

    odd = np.ones(70001, "u1")
    _, *copies = pool.submit(turn, array, odd, array.copy()).result()
    for copy in copies:
        assert (type(copy), copy.dtype, copy.tolist()) == (type(array), array.dtype, array.tolist())
        assert copy.flags.writeable


def test_waiting_tasks_do_not_each_hold_a_copy_of_a_large_argument(here, gate):
    large = np.ones(10**6)
    with dpm.Executor(1) as pool:
        pool.submit(hold, gate)
        futures = [pool.submit(lambda a, n: a.sum() + n, large, n) for n in range(100)]
        assert futures.pop(1).cancel() and futures.pop().cancel()
        assert manager_of(pool).memory_info().rss < 200e6  # of 800 MB
        gate.touch()
        assert [it.result() - 1e6 for it in futures] == [0, *range(2, 99)]


@pytest.mark.slow
def test_an_array_above_two_gibibytes_goes_there_and_back(here):
    large = np.zeros(2**31 + 99, "u1")
    large[[0, 2**31, -1]] = 1, 2, 3
    with dpm.Executor(1) as pool:
        back = pool.submit(lambda array: array, large).result()
    assert (back.shape, back[[0, 2**31, -1]].tolist()) == (large.shape, [1, 2, 3])


def test_workers_draw_different_random_numbers_and_follow_the_callers_path(here, gate, monkeypatch):
    with dpm.Executor(2) as pool:
        here.write("import numpy\ndraw = lambda: numpy.random.random()", "later/chance.py")
        monkeypatch.syspath_prepend(here.folder / "later")
        import chance

        futures = [pool.submit(lambda: hold(gate, chance.draw())) for _ in range(2)]
        wait_for(lambda: all(future.running() for future in futures))
        gate.touch()
        assert futures[0].result() != futures[1].result()
