"""world.due, for a library that owns the loop."""

import dpm
import pytest
from black_box import BlackBox, answer, solve
from mpi4py import MPI

SIZE = MPI.COMM_WORLD.size
needs_two = pytest.mark.skipif(SIZE < 2, reason="needs two ranks")


def run(fn, *args, **options):
    return dpm.run(fn, *args, result="all", **options)


def list_stops(world, steps):
    """Return the library's time and the size whenever it has returned."""
    box, s = BlackBox(world.comm), world.state(stops=[])
    world.keep_files("box", box.save, box.load)

    def should_stop():
        is_due = world.due()
        assert len(set(world.comm.allgather(is_due))) == 1
        return is_due

    for _ in world.steps():
        box.run(steps, should_stop)
        s.stops.append((box.time, world.size))
        if box.time == steps:
            break
    assert box.total() == answer(steps)
    return s.stops


def test_a_library_is_not_stopped_without_need():
    assert run(list_stops, 500) == [(500, SIZE)]


@needs_two
def test_a_schedule_counts_the_calls():
    """The stops at 2 and 8 are for the early checks."""
    stops = run(list_stops, 40, schedule={3: 1, 7: 2, 20: 1})
    assert stops == [(2, SIZE), (3, SIZE), (7, 1), (20, 2), (40, 1)]


def test_checkpoint_every_counts_the_calls(folder):
    stops = run(list_stops, 25, checkpoint=folder, checkpoint_every=10)
    assert [time for time, _ in stops] == [2, 8, 10, 20, 25]
    stops = run(list_stops, 25, checkpoint=folder, checkpoint_every=10, size=1)
    assert stops[-2:] == [(20, SIZE), (25, 1)]


@pytest.mark.filterwarnings("ignore:.*never fired")
@pytest.mark.parametrize("occasion", ["checkpoints", pytest.param("resizes", marks=needs_two)])
def test_a_library_that_asks_before_each_step_gets_on(occasion, folder):
    def fn(world):
        s = world.state(time=0)
        for step in world.steps():
            assert step < 40
            while s.time < 10 and not world.due():
                s.time += 1
            if s.time == 10:
                return step

    if occasion == "checkpoints":
        assert run(fn, checkpoint=folder, checkpoint_every=1) >= 9
    else:
        assert run(fn, schedule={at: 1 + at % 2 for at in range(1, 50)}) >= 9


@needs_two
@pytest.mark.parametrize("ask", ["resize", "request_resize", "policy"])
def test_a_wish_ends_a_step_that_would_last_for_ever(ask):
    def fn(world):
        for _ in world.steps():
            if world.size == 1:
                return world.generation
            if ask == "resize" or (ask == "request_resize" and world.rank == 1):
                getattr(world, ask)(1)
            while not world.due():
                pass
            assert world.due()  # as for a library that takes more steps before it stops

    assert run(fn, policy=(lambda progress: 1) if ask == "policy" else None) == 1


@needs_two
def test_a_change_that_is_due_as_the_library_ends_waits_for_the_next_loop():
    def fn(world):
        for _ in world.steps(name="first"):
            world.request_resize(1)
            while not world.due():
                pass
            break
        for _ in world.steps(1):
            return world.size

    assert run(fn) == 1


@needs_two
def test_another_members_failure_ends_the_step_without_an_error_in_the_callback():
    def fn(world):
        for _ in world.steps():
            assert world.rank == 0, "the last straw"
            BlackBox(MPI.COMM_SELF).run(2**62, world.due)

    with pytest.raises(dpm.MemberError, match="the last straw"):
        run(fn)


@needs_two
def test_members_that_call_it_unequally_are_told():
    def fn(world):
        for _ in world.steps():
            BlackBox(MPI.COMM_SELF).run(2**62 * (world.rank == 0), world.due)
            break

    with pytest.raises(dpm.UsageError, match="out of step"):
        run(fn)


@pytest.mark.parametrize("breaks", [False, True])
def test_a_loop_with_a_number_of_steps_is_refused(breaks):
    def fn(world):
        for _ in world.steps(5):
            BlackBox(world.comm).run(2**62, world.due)
            if breaks:
                break

    with pytest.raises(dpm.UsageError, match="in the loop 'main', which has a number of steps"):
        run(fn)


def test_it_is_false_outside_the_steps():
    def fn(world):
        answers = [world.due()]
        for _ in world.steps(2):
            pass
        return [*answers, world.due()]

    assert run(fn) == [False, False]


@needs_two
def test_it_serves_an_inner_loop_and_a_callback_of_an_earlier_entry():
    def fn(world):
        box, due = BlackBox(world.comm), world.cached("callback", lambda: world.due)
        world.keep_files("box", box.save, box.load)
        for frame in world.steps(3):
            for _ in world.steps(name="solver"):
                box.run(10 * (frame + 1), due)
                if box.time == 10 * (frame + 1):
                    break
        return box.total(), [change.step for change in world.history]

    assert run(fn, schedule={("solver", 4): 1, ("solver", 7): 2}) == (answer(30), [4, 7])


@pytest.mark.slow
def test_check_elastic_passes_a_right_program_and_finds_a_wrong_one(folder, monkeypatch):
    def forgetful(world):
        box, s = BlackBox(world.comm), world.state(time=0)
        for _ in world.steps():
            start = box.time
            box.run(start + 12 - s.time, world.due)
            s.time += box.time - start
            if s.time == 12:
                return box.total()

    monkeypatch.chdir(folder)
    dpm.testing.check_elastic(solve, 12)
    with pytest.raises(AssertionError):
        dpm.testing.check_elastic(forgetful)


def test_a_library_that_does_not_stop_is_reported_once(folder, capfd):
    def fn(world):
        for _ in world.steps():
            return sum(world.due() for _ in range(100))

    overdue = dpm.run(fn, checkpoint=folder, checkpoint_every=5, result="all")
    reports = capfd.readouterr().err.count("but the library has not returned")
    assert overdue > 90 and MPI.COMM_WORLD.allreduce(reports) == 1
