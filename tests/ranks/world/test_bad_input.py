"""Bad input gives the same clear error on every rank, and loses nothing."""

import sys
import time
import types
import warnings

import dpm
import numpy as np
import pytest
from dpm._base import size_limit
from mpi4py import MPI

WORLD = MPI.COMM_WORLD
N = WORLD.size


def nothing(world, *args):
    return None


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"size": 0}, ValueError, "size must be at least 1, not 0"),
        ({"size": -2}, ValueError, "size must be at least 1, not -2"),
        ({"size": 1.5}, TypeError, "size must be an integer"),
        ({"size": 2**40}, ValueError, "size must be at most"),
        ({"schedule": {5: 0}}, ValueError, "size in the schedule at 5 must be at least 1"),
        ({"schedule": {-1: 2}}, ValueError, "step in the schedule must be at least 0"),
        ({"schedule": {1: 2, ("main", 1): 3}}, ValueError, "two entries"),
        ({"schedule": [(1, 2)]}, TypeError, "must be a dict"),
        ({"reserve": -1}, ValueError, "reserve must be at least 0"),
        ({"leavers": "stay"}, ValueError, "'auto', 'park', 'exit'"),
        ({"result": "any"}, ValueError, "'root', 'all'"),
    ],
)
def test_a_bad_option_on_one_rank(options, error, words):
    with pytest.raises(error, match=words):
        dpm.run(nothing, **(options if WORLD.rank == N - 1 else {}))


def test_a_bad_function_or_communicator():
    with pytest.raises(TypeError, match="fn must be a function"):
        dpm.run(5)
    with pytest.raises(TypeError, match="comm must be an mpi4py intracommunicator"):
        dpm.run(nothing, comm="world")
    with pytest.raises(ValueError, match="communicator is null"):
        dpm.run(nothing, comm=MPI.COMM_NULL)
    with pytest.raises(dpm.UsageError, match="inside the function"):
        dpm.run(lambda world: dpm.run(nothing))


@pytest.mark.skipif(N == 1, reason="one caller cannot differ from itself")
def test_callers_pass_the_same_arguments():
    with pytest.raises(ValueError, match="size is 1 on rank 0, but 2 on rank 1"):
        dpm.run(nothing, size=1 + WORLD.rank)
    with pytest.raises(
        ValueError, match="argument 2 of the function differs between ranks 0 and 1"
    ):
        dpm.run(nothing, 7, np.arange(3) * WORLD.rank)
    equal = dict([("a", {"x", "y", "z"}), ("b", 2)][:: -1 if WORLD.rank else 1])
    assert dpm.run(lambda world, table: table["b"], equal, result="all") == 2


def ones(start, stop):
    return np.ones(stop - start)


CALLS = [
    (lambda w: w.resize(0), ValueError, "at least 1 member, not 0"),
    (lambda w: w.resize(-3), ValueError, "at least 1 member, not -3"),
    (lambda w: w.resize("2" if w.rank else 2), TypeError, "must be an integer, not '2'"),
    (
        lambda w: w.resize(1 + w.rank),
        ValueError,
        r"rank 0 is at resize\(1\), but rank 1 is at resize\(2\)",
    ),
    (lambda w: w.resize(5), ValueError, "cannot have 5 members, only 4: the halo of array 'kept'"),
    (lambda w: w.grow(-1), ValueError, "cannot grow by -1"),
    (lambda w: w.shrink(2), ValueError, "at least 1 member, not 0"),
    (lambda w: w.remove([2]), ValueError, "there is no rank 2"),
    (lambda w: w.remove([0, -1]), ValueError, "there is no rank -1"),
    (lambda w: w.remove(range(10**9)), ValueError, "there is no rank 2"),
    (lambda w: w.remove([0, 1]), ValueError, "cannot remove every member"),
    (lambda w: w.remove([w.rank]), ValueError, "different arguments"),
    (lambda w: w.request_resize(0), ValueError, "at least 1 member"),
    (lambda w: w.request_remove(7), ValueError, "there is no rank 7"),
    (lambda w: w.array("u", 4 + w.rank), ValueError, r"array\('u', \(4,\).* array\('u', \(5,\)"),
    (lambda w: w.array("uv"[w.rank], 4), ValueError, "different arguments"),
    (lambda w: w.array("u" * 200, 4 + w.rank), ValueError, r"uu', \(4,\).* but .*uu', \(5,\)"),
    (lambda w: w.grow(1, "h" * 200 + "ab"[w.rank]), ValueError, r"hha\S*, but .*hhb"),
    (lambda w: w.drain("h" * 200 + "ab"[w.rank]), ValueError, r"hha\S*, but .*hhb"),
    (lambda w: w.array("u" * 9000, 4 + w.rank), ValueError, "0 and 1 are both at array.* differ"),
    (lambda w: w.array("u", -1), ValueError, "at least 0"),
    (lambda w: w.array("u", ()), ValueError, "needs an axis"),
    (lambda w: w.array("u", 4, axis=1), ValueError, "axis of array 'u' must be at most 0"),
    (lambda w: w.array("u", 4, object), TypeError, "object dtype"),
    (lambda w: w.array("u", 4, [("a", object)]), TypeError, "object dtype"),
    (lambda w: w.array("u", 5, halo=3), ValueError, "wider than a block: 5 rows among 2 members"),
    (
        lambda w: w.array("u", 5, init=lambda a, b: np.ones(3)),
        ValueError,
        r"init\(3, 5\) of array 'u' returned shape \(3,\) on rank 1, but .* shape \(2,\)",
    ),
    (lambda w: w.array("u", 4, init=lambda a, b: None), ValueError, "returned None"),
    (lambda w: w.array("u", 4, init=np.ones(4)), TypeError, "must be a function"),
    (lambda w: w.array("u", 2**55), MemoryError, "allocate"),
    (lambda w: w.array("kept", 9), ValueError, "was declared as"),
    (lambda w: w.array("kept", 8, halo=2).gather(root=2), ValueError, "there is no rank 2"),
    (lambda w: w.array("kept", 8, halo=2).gather(root=w.rank), ValueError, "different arguments"),
    (lambda w: w.rows("r", lambda: np.array([None])), TypeError, "object dtype"),
    (lambda w: w.rows("r", lambda: 5 if w.rank else []), TypeError, "must be a list"),
    (lambda w: w.rows("r", lambda: np.ones((1, 1 + w.rank))), ValueError, "different arguments"),
    (lambda w: w.steps(-1, "other"), ValueError, "n must be at least 0"),
    (lambda w: w.once("o", lambda: (i for i in [])), TypeError, "cannot be pickled"),
    (lambda w: w.own(5), TypeError, "free"),
    (lambda w: w.rng(1, key=0.5), TypeError, "key must be"),
]


def test_each_bad_call_raises_alike_on_all_members_and_the_job_goes_on():
    def fn(world):
        kept = world.array("kept", 8, halo=2, init=ones)
        for step in world.steps(len(CALLS)):
            call, error, words = CALLS[step]
            with pytest.raises(error, match=words) as raised:
                call(world)
            assert world.comm.allgather(str(raised.value)) == [str(raised.value)] * 2
        return world.generation, world.comm.allreduce(kept.local.sum())

    assert dpm.run(fn, size=2, result="all") == (0, 8)


TOO_MANY = 10**6


@pytest.mark.parametrize(
    "options", [{"size": TOO_MANY}, {"reserve": TOO_MANY}, {"schedule": {10**9: TOO_MANY}}]
)
def test_too_many_processes_are_refused_before_the_function_starts(options):
    with pytest.raises(ValueError, match=r"above the limit of \d+ .* DPM_MAX_SIZE=1000\d\d\d "):
        dpm.run(lambda world: 1 / 0, **options)


def test_too_many_processes_are_refused_and_the_job_goes_on():
    def fn(world):
        for call in (world.resize, world.grow, lambda n: world.resize(n, wait=False)):
            with pytest.raises(ValueError, match="above the limit"):
                call(TOO_MANY)
        world.request_resize(TOO_MANY)
        with pytest.warns(RuntimeWarning, match="was refused: 1000000 processes are above"):
            list(world.steps(5))
        return world.size

    assert dpm.run(fn, result="all") == N


def test_the_limit_is_64_processes_for_each_core_or_what_the_environment_allows(monkeypatch):
    def admits(size):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # the entry never fires, so nothing is started
                dpm.run(nothing, schedule={1: size})
        except ValueError as error:
            assert "DPM_MAX_SIZE" in str(error)
            return False
        return True

    limit = 64 * WORLD.allreduce(size_limit.count_cores(), MPI.MAX)
    assert admits(limit) and not admits(limit + 1)
    monkeypatch.setenv("DPM_MAX_SIZE", "1")
    assert admits(limit)
    monkeypatch.setenv("DPM_MAX_SIZE", str(TOO_MANY))
    assert admits(TOO_MANY) and not admits(TOO_MANY + 1)
    monkeypatch.setenv("DPM_MAX_SIZE", "many")
    assert not admits(1)


def test_an_uncaught_refusal_reaches_every_caller_as_it_is():
    with pytest.raises(ValueError, match="at least 1 member"):
        dpm.run(lambda world: world.resize(0), size=1)


def test_a_schedule_that_a_halo_rules_out_fails_at_the_declaration():
    with pytest.raises(ValueError, match="8 rows among 5 members"):
        dpm.run(lambda world: world.array("u", 8, halo=2), size=1, schedule={10**6: 5})


def test_a_result_that_cannot_be_pickled():
    def fn(world):
        return (i for i in range(3))

    with pytest.raises(TypeError, match="the result cannot be pickled"):
        dpm.run(fn, size=2, result="all")


@pytest.fixture
def unimportable(monkeypatch):
    """A function from a module that this process has, and that a newcomer cannot import."""
    module = types.ModuleType("only_here")
    exec("def helper(): return 1", vars(module))
    monkeypatch.setitem(sys.modules, "only_here", module)
    return [module.helper]


class Unloadable:
    def __reduce__(self):
        return divmod, (1, 0)


def grow_by_call(world):
    for step in world.steps(4):
        if step == 1:
            with pytest.raises(dpm.SpawnError) as raised:
                world.grow(2)
    return raised.value


def grow_in_the_background(world):
    world.grow(2, wait=False)
    with pytest.raises(dpm.SpawnError) as raised:
        for _ in world.steps():
            time.sleep(0.001)
    return raised.value


def grow_by_schedule(world):
    with pytest.raises(dpm.SpawnError) as raised:
        list(world.steps(4, name="scheduled"))
    assert list(world.steps(4, name="scheduled")) == [2, 3]
    return raised.value


def grow_by_request(world):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if world.rank == 0:
            world.request_resize(world.size + 1)
        for _ in world.steps():
            if world.comm.bcast(bool(caught)):
                return caught and caught[0].message


@pytest.mark.parametrize(
    "how", [grow_by_call, grow_in_the_background, grow_by_schedule, grow_by_request]
)
def test_the_job_goes_on_after_a_newcomer_fails_to_import(how, unimportable):
    def fn(world, _):
        u = world.array("u", 8, init=ones)
        return str(how(world)), world.size, world.comm.allreduce(u.local.sum())

    schedule = {("scheduled", 2): N + 1} if how is grow_by_schedule else None
    text, size, total = dpm.run(fn, unimportable, schedule=schedule, result="all")
    assert "Traceback" in text and "No module named 'only_here'" in text
    assert (size, total) == (N, 8)


def test_a_newcomer_that_fails_to_unpickle():
    with pytest.raises(dpm.SpawnError, match=r"(?s)Traceback.*ZeroDivisionError"):
        dpm.run(nothing, Unloadable(), size=N + 1)
