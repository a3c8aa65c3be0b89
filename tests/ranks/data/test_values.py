import collections
import os
from concurrent.futures import ThreadPoolExecutor

import dpm
import numpy as np
import pytest
from mpi4py import MPI

N = MPI.COMM_WORLD.size
WANDER = {"size": 2, "schedule": {1: 3, 2: 1, 3: 3}, "leavers": "park", "result": "all"}


def test_state_keeps_its_first_values_and_reaches_newcomers():
    def fn(world):
        s = world.state(count=10 * world.generation, seen=[])
        world.state(later=np.arange(3))
        for step in world.steps(4):
            s.count += 1
            s.seen.append(step)
        return world.comm.gather((s.count, s.seen, s.later.tolist()))

    assert dpm.run(fn, **WANDER) == [(4, [0, 1, 2, 3], [0, 1, 2])] * 3


def test_state_that_differs_is_an_error_naming_the_field():
    def fn(world):
        s = world.state(fine=1, rho=0.0)
        for _ in world.steps(4):
            s.rho += world.rank

    with pytest.raises(dpm.UsageError, match=r"field 'rho'.*rank 0 has 0.0, but rank 1 has 1.0"):
        dpm.run(fn, **WANDER)


def test_equal_state_with_different_pickles_is_no_error():
    def fn(world):
        s = world.state()
        for _ in world.steps(4):
            order = -1 if world.rank else 1
            s.table = dict([("a", float("nan")), ("b", {0, 8, 16})][::order])
            s.number = np.float64(1) if world.rank else 1.0
        return sorted(s.table)

    assert dpm.run(fn, **WANDER) == ["a", "b"]


def test_state_that_cannot_be_pickled_is_named():
    def fn(world):
        world.state(numbers=(i for i in range(3)))
        for _ in world.steps(4):
            pass

    with pytest.raises(TypeError, match=r"field 'numbers' of world\.state cannot be pickled"):
        dpm.run(fn, **WANDER)


def test_a_tally_keeps_the_shares_of_leavers():
    def fn(world):
        count = world.tally("count", zero=100)
        vector = world.tally("vector", np.zeros(2))
        ranks = world.tally("ranks", collections.Counter())
        buffer = np.ones(2)
        for _ in world.steps(4):
            count.add(1)
            buffer[:] = 1, world.rank
            vector.add(buffer)
            buffer[:] = -5
            if world.rank:
                ranks.add(collections.Counter([world.rank]))
        totals = count.total(), vector.total().tolist(), ranks.total()
        assert world.comm.allgather(totals) == [totals] * world.size
        return totals

    assert dpm.run(fn, **WANDER) == (109, [9, 7], {1: 3, 2: 2})


def test_once_and_cached():
    def fn(world):
        calls = world.tally("calls")
        first = world.once("first", lambda: calls.add(1) or (world.rank, world.generation))
        pid = world.cached("pid", lambda: calls.add(100) or os.getpid())
        for _ in world.steps(4):
            assert (first, pid) == ((0, 0), os.getpid())
        return calls.total(), len({member.id for member in world.members})

    assert dpm.run(fn, **WANDER) == (302, 3)


def test_random_streams():
    def fn(world):
        own, keyed = world.tally("own", []), world.tally("keyed", [])
        generator = world.rng(7)
        for step in world.steps(4):
            own.add([generator.integers(2**62)])
            keyed.add([(step, world.rng(7, key=("noise", step)).integers(2**62))])
        others = [world.rng(7, key).integers(2**62) for key in (1, -1, "1", (1,), (1, 0), ())]
        return own.total(), keyed.total(), others

    own, keyed, others = dpm.run(fn, **WANDER)
    assert len(set(own)) == len(own) == 9
    assert len(set(keyed)) == len({value for _, value in keyed}) == 4
    assert len(set(others)) == 6


def test_own_frees_when_the_function_is_left():
    made = []

    def fn(world):
        assert not any(world.context or [])
        split = world.own(world.comm.Split(world.rank % 2))
        window = world.own(MPI.Win.Allocate(8, comm=MPI.COMM_SELF))
        if world.context is not None:
            world.context.extend([split, window, world.comm])
        for _ in world.steps(4):
            split.Barrier()
        return True

    assert dpm.run(fn, context=made, **WANDER)
    assert not any(made)
    assert made or MPI.COMM_WORLD.rank > 2


def test_a_tally_that_only_a_leaver_has_declared_is_kept():
    def fn(world):
        for step in world.steps(3):
            if step == 0 and world.rank == 2:
                world.tally("late").add(5)
            if step == 1:
                world.remove(0)  # which has had the share since the last step
        return world.tally("late").total()

    assert dpm.run(fn, size=3, schedule={1: 2}, result="all") == 5


def test_threads_lose_no_addition():
    def fn(world):
        image, one = world.tally("image"), np.ones(100_000)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda _: image.add(one), range(600)))
        return set(image.total())

    assert dpm.run(fn, result="all") == {600 * N}


def test_a_share_is_as_wide_as_the_tallys_zero():
    def fn(world):
        hits, image = world.tally("hits"), world.tally("image", np.zeros(2, np.int64))
        for _ in range(3):
            hits.add(np.True_)
            image.add(np.full(2, 200, np.uint8))
        return hits.total(), image.total().tolist()

    assert dpm.run(fn, result="all") == (3 * N, [600 * N] * 2)
