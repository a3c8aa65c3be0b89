import os

import dpm
import numpy as np
import pytest
from medley import medley
from mpi4py import MPI

N = MPI.COMM_WORLD.size


def test_check_elastic_finds_an_accumulator_that_is_wrongly_called_scratch():
    def fn(world):
        world.scratch("total")
        total = 0
        for step in world.steps(10):
            total += step
        return {"total": total}

    with pytest.raises(AssertionError, match=r"the result\['total'\] is 45 at a fixed size"):
        dpm.testing.check_elastic(fn)


def test_a_refusal_fails_the_check():
    def fn(world):
        generator, s = np.random.default_rng(1), world.state(x=0.0)
        for _ in world.steps(10):
            s.x += generator.random()
        return s.x

    with pytest.raises(AssertionError, match="the steps change `generator`") as failure:
        dpm.testing.check_elastic(fn)
    assert isinstance(failure.value, dpm.UsageError)


def test_check_elastic_passes_a_sound_function_after_resizing_it():
    def fn(world, n):
        u = world.array("u", n, init=lambda start, stop: np.sin(np.arange(start, stop)))
        total, s = world.tally("total"), world.state(steps=[])
        for step in world.steps(10):
            total.add(u.local.sum() * world.rng(1, key=step).random())
        s.steps = [change.step for change in world.history]
        assert s.steps == [1, 2, 5, 6][: len(s.steps)]
        return total.total(), u.gather()

    dpm.testing.check_elastic(fn, 100)


def test_check_elastic_refuses_a_check_that_cannot_fail():
    with pytest.raises(dpm.UsageError, match="returns a result"):
        dpm.testing.check_elastic(lambda world: None)
    with pytest.raises(dpm.UsageError, match=r"has world\.steps"):
        dpm.testing.check_elastic(lambda world: 1)


def test_nested_loops_and_every_kind_of_data_pass():
    dpm.testing.check_elastic(medley)


def resets_before_the_loop(world):
    world.array("bystander", 4)
    u = world.array("u", 4)
    last = world.cached("last", lambda: {"size": world.size})
    if last["size"] != world.size:  # which no rehearsal at the same size can show
        u.local, last["size"] = 0, world.size
    for _ in world.steps(10):
        u.local += 1
    return u.gather()


def forgets_a_variable(world):
    s, total, speed = world.state(t=0), world.tally("distance"), 0
    world.scratch("speed")
    for _ in world.steps(10):
        s.t, speed = s.t + 1, speed + 1
        total.add(speed * (world.rank == 0))
    return total.total()


def counts_in_the_process(world):
    s, own = world.state(count=0), world.cached("own", lambda: {"count": 0})
    for _ in world.steps(10):
        own["count"] += 1
        s.count = world.comm.bcast(own["count"])
    return s.count


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (resets_before_the_loop, "array 'u', before step 1 of loop 'main', right after.*init="),
        (forgets_a_variable, "tally 'distance', before step 2 of loop 'main'.*world.scratch"),
        (counts_in_the_process, "stopped and resumed.*state 'count', before.*not saved.*buffer="),
    ],
)
def test_the_data_that_first_differed_and_the_likely_cause_are_named(fn, words):
    with pytest.raises(AssertionError, match=words):
        dpm.testing.check_elastic(fn)


class Counter:
    t = 0

    def run(self, world, *, by):
        world.keep("counter", self, "t")
        for _ in world.steps(4):
            self.t += by
        return self.t


def test_each_trial_starts_from_the_same_object():
    dpm.testing.check_elastic((counter := Counter()).run, kwargs={"by": 2})
    assert counter.t == 0


@pytest.mark.parametrize("halo", [0, 2])
def test_a_spawned_newcomer_takes_part_even_if_the_launch_is_the_largest_size(halo):
    launched = MPI.COMM_WORLD.allgather(os.getpid())

    def fn(world):
        world.array("u", 2 * max(N, 2), halo=halo)
        s = world.state(has_met_one=False)
        for _ in world.steps(4):
            s.has_met_one |= any(member.pid not in launched for member in world.members)
        return [s.has_met_one]

    with pytest.raises(AssertionError, match="is False at a fixed size, but True"):
        dpm.testing.check_elastic(fn)


def test_a_function_may_note_things_in_its_closure_and_is_resumed_at_two_sizes():
    sizes = []

    def fn(world):
        sizes.append(world.size)
        list(world.steps(10))
        return "done"

    dpm.testing.check_elastic(fn)
    assert MPI.COMM_WORLD.rank > 0 or len(set(sizes[-4:])) == 2


def test_the_initializer_reaches_each_trial(monkeypatch):
    def fn(world):
        list(world.steps(4))
        return set(world.comm.allgather(os.environ["STARTED_IN"] == str(os.getpid())))

    monkeypatch.setenv("STARTED_IN", "none")
    dpm.testing.check_elastic(
        fn, initializer=lambda: os.environ.update(STARTED_IN=str(os.getpid()))
    )
    assert os.environ["STARTED_IN"] == str(os.getpid())
