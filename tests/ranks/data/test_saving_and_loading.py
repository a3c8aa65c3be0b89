"""world.keep of an object with a state_dict, and with save= and load=."""

import mmap
import struct

import dpm
import numpy as np
import pytest
from mpi4py import MPI

SIZE = MPI.COMM_WORLD.size
needs_two = pytest.mark.skipif(SIZE < 2, reason="needs two ranks")
SCHEDULE = {3: 1, 6: SIZE}


def run(fn, *args, **options):
    return dpm.run(fn, *args, result="all", **options)


def changed(fn, folder, *args):
    """Shrink and grow again. One rank alone resumes from a checkpoint instead."""
    if SIZE > 1:
        return run(fn, *args, schedule=SCHEDULE)
    run(fn, *args, checkpoint=folder, checkpoint_every=5)
    return run(fn, *args, checkpoint=folder, checkpoint_every=5, resume="changed")


class Filter:
    def __init__(self):
        self.count, self.sums, self.late = 0, np.zeros(2), 0

    def add(self, value):
        self.count += 1
        self.sums += value, self.count

    def state_dict(self):
        return {"count": self.count, "sums": self.sums}

    def load_state_dict(self, state):
        self.count, self.sums[:] = state["count"], state["sums"]


class Hidden:
    """Its state is in memory that no fingerprint sees, as a C library's is."""

    def __init__(self):
        self._memory = mmap.mmap(-1, 8)

    def get(self):
        return struct.unpack("d", self._memory)[0]

    def set(self, value):
        struct.pack_into("d", self._memory, 0, value)


def by_object(world, it):
    world.keep("it", it)


def by_functions(world, it):
    world.keep("it", save=lambda: it.state_dict(), load=lambda state: it.load_state_dict(state))


@pytest.mark.parametrize("keep", [by_object, by_functions])
@pytest.mark.parametrize("place", ["local", "argument", "cached"])
def test_the_state_goes_through_changes(keep, place, folder):
    def fn(world, given):
        it = world.cached("it", Filter) if place == "cached" else given or Filter()
        it.count, it.sums[:] = 0, 0  # in place, which must not reach what was saved
        keep(world, it)
        for step in world.steps(8):
            it.add(step)
        return it.count, it.sums.tolist()

    assert changed(fn, folder, Filter() if place == "argument" else None) == (8, [28, 36])


@needs_two
def test_a_state_dict_is_not_rehearsed_at_every_change():
    def fn(world):
        calls = world.cached("calls", Hidden)  # which no rehearsal undoes
        calls.set(calls.get() + 1)
        by_object(world, it := Filter())
        for step in world.steps(30):
            it.add(step)
        return calls.get() - (world.generation + 1), world.generation

    rehearsals, changes = run(fn, schedule={at: 1 + at % 2 for at in range(10, 30)})
    assert changes >= 20 and 1 <= rehearsals <= 3


def test_rank_0s_value_is_kept_and_all_members_call_both(folder):
    def fn(world):
        part = Hidden()

        def load(total):
            part.set(world.comm.scatter([total] + [0] * (world.size - 1)))

        world.keep("sum", save=lambda: world.comm.reduce(part.get()), load=load)
        for _ in world.steps(8):
            part.set(part.get() + len(range(world.rank, 10, world.size)))
        return world.comm.allreduce(part.get())

    assert changed(fn, folder) == 80


def test_rounding_in_a_load_is_no_fault(folder):
    def fn(world):
        it = Hidden()
        world.keep("it", save=it.get, load=lambda value: it.set(np.nextafter(value, 0)))
        for _ in world.steps(8):
            it.set(it.get() + 1)
        return it.get()

    assert changed(fn, folder) == pytest.approx(8)


@needs_two
@pytest.mark.parametrize("since", [0, 5])
def test_an_objects_state_must_be_alike(since):
    def fn(world):
        world.keep("it", it := Filter())
        for step in world.steps(9):
            it.add(world.rank * (step >= since))

    words = r"members disagree on world\.keep\('it'\): its state\['sums'\] has other values on rank"
    with pytest.raises(dpm.UsageError, match=words):
        run(fn, schedule={7: 1})


@needs_two
def test_a_members_own_state_is_not_replaced_by_rank_0s():
    def fn(world):
        by_functions(world, it := Filter())
        for _ in world.steps(12):
            it.add(world.rank)
        return world.comm.allreduce(it.sums)

    with pytest.raises(dpm.UsageError, match=r"the steps change `it\.sums`"):
        run(fn, size=1, schedule={4: 2, 10: 1})


@pytest.mark.parametrize("keep", [by_object, by_functions])
@pytest.mark.parametrize("is_lasting", [False, True])
@pytest.mark.parametrize("since", [0, 4])
def test_an_incomplete_save_is_refused(keep, is_lasting, since, folder):
    def fn(world, given):
        keep(world, it := given or Filter())
        for step in world.steps(8):
            it.add(step)
            it.late += step * (step >= since)
        return it.late

    with pytest.raises(dpm.UsageError, match=r"the steps change `\w+\.late`"):
        changed(fn, folder, Filter() if is_lasting else None)


@pytest.mark.parametrize("since", [0, 4])
@pytest.mark.parametrize("fault", ["load", "set-up"])
def test_hidden_state_that_does_not_come_back_is_refused(fault, since, folder):
    def fn(world):
        it = Hidden()
        world.keep("it", save=it.get, load=float if fault == "load" else it.set)
        if fault == "set-up":
            it.set(0)
        for step in world.steps(8):
            it.set(it.get() + (step >= since))

    words = r"world\.keep\('it'\) would not restore .* is 0\.0 then, but [1-9]\.0 in the save"
    with pytest.raises(dpm.UsageError, match=words):
        changed(fn, folder)


@needs_two
def test_a_declined_request_leaves_a_cached_holder_as_it_was():
    def fn(world):
        it = world.cached("it", Hidden)
        world.keep("it", save=it.get, load=it.set)
        it.set(0)
        for step in world.steps(6):
            it.set(it.get() + 1)
            if step == 2:  # as a request from outside does
                world._entry.job.resize(1, True)
        return it.get(), world.size

    assert run(fn) == (6, SIZE)


def test_a_call_that_later_entries_skip_is_refused(folder):
    def fn(world):
        it = Hidden()
        world.once("keep", lambda: world.keep("it", save=it.get, load=it.set))
        for _ in world.steps(8):
            it.set(it.get() + 1)

    with pytest.raises(dpm.UsageError, match=r"without calling world\.keep\('it'\)"):
        changed(fn, folder)


def test_a_name_passes_to_a_new_holder_and_can_be_dropped(folder):
    def fn(world):
        world.keep("it", first := Filter())
        for step in world.steps(1, name="first"):
            first.add(step)
        world.drop("it")
        world.keep("it", Filter())
        world.keep("it", it := Filter())
        for step in world.steps(8):
            world.keep("it", it)
            it.add(step)
        world.keep("it", last := Filter())
        return last.count

    assert changed(fn, folder) == 8


@pytest.mark.parametrize(
    ("arguments", "keywords", "words"),
    [
        ((), {}, r"save of keep\('it'\) must be a function"),
        ((Filter,), {}, "or an object with state_dict"),
        ((), {"save": list}, r"load of keep\('it'\) must be a function"),
        ((), {"save": 1, "load": list}, r"save of keep\('it'\) must be a function"),
        ((Filter(),), {"save": list, "load": list}, "either an object, or save="),
        ((Filter(), "count"), {"load": list}, "either an object, or save="),
    ],
)
def test_bad_arguments(arguments, keywords, words):
    with pytest.raises(TypeError, match=words):
        run(lambda world: world.keep("it", *arguments, **keywords))


def test_a_state_that_cannot_be_pickled_is_named(folder):
    def fn(world):
        world.keep("it", save=lambda: (it for it in ()), load=list)
        for _ in world.steps(8):
            pass

    with pytest.raises(TypeError, match=r"the state of world\.keep\('it'\)"):
        changed(fn, folder)


def test_a_save_that_was_whole_at_first_is_checked_again():
    def fn(world):
        x = np.zeros(3)
        world.keep("x", save=x.round, load=lambda saved: np.copyto(x, saved))
        for step in world.steps(20):
            x += 1 if step < 10 else 0.25
        return x.sum()

    with pytest.raises(dpm.UsageError, match="the steps change `x`"):
        dpm.run(fn, size=1, schedule={5: 2, 15: 1})
