import concurrent.futures as cf
import functools
import itertools
import threading
import time

import dpm
import numpy as np
import pytest
from farm import crash, hold, holders, logged, manager_of, runs, square
from hypothesis import given, settings
from hypothesis import strategies as st
from support import wait_for

VALUES = st.recursive(
    st.none() | st.integers() | st.text(max_size=3) | st.integers(0, 99999).map(bytes),
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner, inner),
    max_leaves=4,
)
SIZES = st.none() | st.integers(1, 9)


@settings(max_examples=40)
@given(st.lists(VALUES, max_size=8), st.integers(1, 30), SIZES, SIZES, st.booleans())
def test_it_gives_what_the_builtin_does(pool, values, times, chunksize, buffersize, unordered):
    items = values * times
    options = {"chunksize": chunksize, "buffersize": buffersize, "unordered": unordered}
    pairs = pool.map(lambda *pair: pair, itertools.count(), items, **options)
    assert (sorted(pairs) if unordered else list(pairs)) == list(enumerate(items))
    assert list(pool.map(lambda item: item, items, chunksize=chunksize)) == items


def test_starmap_and_no_items(pool):
    assert list(pool.starmap(pow, [(2, 3), [3, 2], iter((5, 1))])) == [8, 9, 5]
    assert list(pool.map(square, [])) == list(pool.map(square)) == []


def test_calls_in_one_batch_share_no_argument_or_result(pool):
    scratch, large = [0], np.zeros(10**4)

    def change(item, index):
        item.append(index)
        scratch[0] = large[0] = index
        return item, scratch, large if index % 50 == 0 else None

    found = list(pool.map(change, [[]] * 500, range(500), chunksize=100))
    assert [each[:2] for each in found] == [([index], [index]) for index in range(500)]
    assert [each[2][0] for each in found[::50]] == list(range(0, 500, 50))


@pytest.mark.parametrize(
    ("fn", "bad", "error"),
    [
        (lambda x: x // (x != 700), 700, ZeroDivisionError),
        (lambda x: threading.Lock() if x == 700 else x, 700, TypeError),
        (lambda x: x, threading.Lock(), TypeError),
        (lambda x: crash() if x == 700 else x, 700, dpm.MemberLost),
    ],
)
def test_an_error_comes_at_its_own_place(pool, fn, bad, error):
    results = pool.map(fn, [*range(700), bad, *range(701, 3000)])
    assert list(itertools.islice(results, 700)) == list(range(700))
    with pytest.raises(error):
        next(results)


def give_each_worker_a_slow_task(pool, gate):
    """After quick tasks a worker is sent some ahead, so that items start out of their order."""
    tasks = [pool.submit(lambda: time.sleep(hold(gate, 0.01))) for _ in range(2)]
    try:
        wait_for(lambda: len(holders(gate)) == 2)
    finally:
        gate.touch()
    assert [task.result() for task in tasks] == [None, None]


def test_the_timeout_counts_from_the_call_and_cancels_the_rest(pool, gate, log):
    def work(x):
        return logged(log, x) and hold(gate)

    give_each_worker_a_slow_task(pool, gate.with_name("earlier"))
    results = pool.map(work, range(50), timeout=1)
    assert next(results) == 0
    wait_for(lambda: len(holders(gate)) == 2)
    with pytest.raises(cf.TimeoutError):
        next(results)
    gate.touch()
    assert list(pool.map(time.sleep, [0.05, 0.05])) == [None, None]
    assert runs(log) == [0, 1, 2]


def test_unordered_results_do_not_wait_for_a_slow_one(pool, gate):
    results = pool.map(lambda x: x or hold(gate, 0), range(200), unordered=True)
    assert sorted(itertools.islice(results, 199)) == list(range(1, 200))
    gate.touch()
    assert list(results) == [0]


def test_slow_calls_after_quick_ones_are_shared_out(pool, gate):
    results = pool.map(lambda x: hold(gate, x) if x >= 5000 else x, range(5002))
    wait_for(lambda: len(holders(gate)) == 2)
    gate.touch()
    assert list(results) == list(range(5002))


def test_buffersize_takes_no_more_from_an_endless_iterator(pool):
    source = itertools.count()
    results = pool.map(square, source, buffersize=100)
    assert list(itertools.islice(results, 5000)) == [n * n for n in range(5000)]
    assert 5000 <= next(source) <= 5100


def test_an_endless_map_keeps_memory_level(pool):
    import psutil

    def resident_after(count):
        assert sum(1 for _ in itertools.islice(results, count)) == count
        processes = [psutil.Process(), manager_of(pool), *manager_of(pool).children(True)]
        return sum(process.memory_info().rss for process in processes)

    results = pool.map(bytes.upper, (bytes(10**4) for _ in itertools.count()), buffersize=200)
    before = resident_after(5000)
    assert resident_after(30000) - before < 30e6  # of 600 MB that have passed


def test_progress_shows_a_bar(pool, capsys):
    assert sum(pool.map(square, range(40), progress=True)) == 20540
    assert "40/40" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["chunksize", "buffersize"])
def test_bad_sizes_are_refused(pool, name):
    with pytest.raises(ValueError, match=f"{name} must be at least 1"):
        pool.map(square, [1], **{name: 0})


def test_scipy_finds_what_it_does_serially(pool):
    from scipy.optimize import differential_evolution

    def cost(x, shift):
        return ((x - shift) ** 2).sum() + np.sin(5 * x).sum()

    solve = functools.partial(
        differential_evolution, cost, [(-3, 3)] * 3, (1,), maxiter=20, updating="deferred"
    )
    found = solve(seed=1, workers=pool.map, callback=lambda x, convergence: pool.resize(2))
    assert found.x.tolist() == solve(seed=1).x.tolist()


def test_emcee_draws_the_chain_that_it_does_serially(pool):
    import emcee

    def chain(pool):
        sampler = emcee.EnsembleSampler(8, 2, lambda x, s: -x @ x / s, args=[2], pool=pool)
        start = np.random.default_rng(0).normal(size=(8, 2))
        sampler.run_mcmc(emcee.State(start, random_state=np.random.RandomState(1).get_state()), 50)
        return sampler.get_chain().tolist()

    assert chain(pool) == chain(None)


def test_dask_runs_its_graphs_on_it(pool):
    import dask
    import dask.array as da

    matrix = da.arange(360000, chunks=60000).reshape(600, 600)
    total = dask.delayed(lambda a, b: a + b)((matrix + matrix.T).sum(), 1)
    assert total.compute(scheduler=pool) == 360000 * 359999 + 1
