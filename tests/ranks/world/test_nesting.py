"""Loops within loops, and phases."""

import contextlib

import dpm
import numpy as np
import pytest
from hypothesis import strategies as st
from medley import INNER, OUTER, answer, medley
from mpi4py import MPI
from support import together

N = MPI.COMM_WORLD.size
OTHER = 1 if N > 1 else 2


def run(fn, *args, **options):
    return dpm.run(fn, *args, result="all", **options)


# A program is a list of phases and loops, each a count (None for a phase), a step at which to
# break, and a program.
PROGRAMS = st.recursive(
    st.just([]),
    lambda inner: st.lists(
        st.tuples(st.none() | st.integers(0, 3), st.integers(0, 5), inner), min_size=1, max_size=2
    ),
    max_leaves=6,
)


def interpret(steps, phase, note, program, path=()):
    """`note` is called last in each step and phase, where it runs exactly once."""
    for number, (count, last, inner) in enumerate(program):
        here = (*path, number)
        if count is None:

            def body(*_, inner=inner, here=here):
                interpret(steps, phase, note, inner, here)
                note(here)
                return here

            assert phase(f"part {number}", body) == here
            continue
        for step in steps(count, f"part {number}"):
            interpret(steps, phase, note, inner, (*here, step))
            note((*here, step))
            if step == last:
                break


@together(st.tuples(PROGRAMS, st.lists(st.integers(1, N), min_size=1, max_size=7)), examples=120)
def test_any_nesting_runs_each_step_once_and_in_order(example):
    program, sizes = example

    def fn(world):
        s = world.state(notes=[])

        def note(place):
            s.notes.append(place)
            world.resize(sizes[len(s.notes) % len(sizes)])

        interpret(world.steps, world.phase, note, program)
        for _ in world.steps(2, name="for the last resize"):
            pass
        return s.notes

    expected = []
    interpret(lambda count, name: range(count), lambda name, fn: fn(), expected.append, program)
    assert run(fn) == expected


@pytest.mark.parametrize("every", [1, 2, 5])
def test_everything_together_survives_resizes_in_the_inner_loop(every):
    def resize(world, number):
        if number % every == 0 and number < OUTER * INNER - 1:
            world.resize([N + 1, 1, N, max(N - 1, 1)][number // every % 4])

    assert run(medley, resize, schedule={("warm", 1): OTHER}, leavers="park") == answer()


def test_a_schedule_names_the_first_time_that_an_inner_loop_is_at_a_step():
    def fn(world):
        s = world.state(sizes=[])
        for _ in world.steps(2):
            for _ in world.steps(3, name="inner"):
                s.sizes.append(world.size)
        return s.sizes, [change.step for change in world.history]

    assert run(fn, size=1, schedule={("inner", 2): 2, 1: 1}) == ([1, 1, 2, 1, 1, 1], [2, 1])


def test_a_name_that_an_outer_loop_has_too_means_that_loop():
    def fn(world):
        s = world.state(sizes=[])
        for _ in world.steps(2):
            for _ in world.steps(2):
                s.sizes.append(world.size)
        return s.sizes

    assert run(fn, size=1, schedule={1: 2}) == [1, 1, 2, 2]


def test_an_outer_loop_may_be_wrapped():
    def wrapped(steps):
        yield from ((str(step), step) for step in steps)

    def fn(world):
        s = world.state(seen=[])
        for _, t in wrapped(world.steps(2)):
            s.seen += [(t, i) for i in world.steps(1, name="first")][:0]
            for i in world.steps(2, name="inner"):
                s.seen.append((t, i))
        return s.seen

    assert run(fn, schedule={("inner", 1): OTHER}) == [(0, 0), (0, 1), (1, 0), (1, 1)]


def test_a_loop_that_is_advanced_by_hand_cannot_hold_another():
    def fn(world):
        outer = world.steps(3)
        next(outer)
        list(world.steps(2, name="inner"))
        next(outer)

    with pytest.raises(dpm.UsageError, match="only in the body of its `for` statement"):
        run(fn)


class Holder:
    t = 0


CHANGES = {
    "array 'u'": lambda world, it: world.array("u", 8, halo=1).local.__iadd__(1),
    "rows 'r'": lambda world, it: world.rows("r", list).local.append(1),
    "state 'n'": lambda world, it: setattr(world.state(), "n", world.state().n + 1),
    "tally 'sum'": lambda world, it: world.rank == world.size - 1 and world.tally("sum").add(1),
    "keep 'it'": lambda world, it: setattr(it, "t", it.t + 1),
}


def changing(world, what, at, has_phase=False):
    world.keep("it", it := Holder(), "t")
    world.array("u", 8, halo=1), world.rows("r", list), world.state(n=0), world.tally("sum")
    for t in world.steps(4):
        list(world.steps(1, name="first"))
        if t == 2 and len(at) > 1:
            world.resize(OTHER)
        if t in at and has_phase:
            world.phase("change", CHANGES[what], it)
        elif t in at:
            CHANGES[what](world, it)
        world.array("u", 8, halo=1).update_halo()
        for i in world.steps(2, name="inner"):
            if (t, i) == (3, 0) and len(at) == 1:
                world.resize(OTHER)
    return it.t


@pytest.mark.parametrize("what", CHANGES)
@pytest.mark.parametrize("at", [(0, 1, 2, 3), (3,)], ids=["in each step", "in a late step"])
def test_a_change_before_an_inner_loop_is_refused_with_its_name_and_the_remedy(what, at):
    words = f"each step of the loop 'main' changes {what} before the loop 'inner'.*world.phase"
    with pytest.raises(dpm.UsageError, match=words):
        run(changing, what, at)
    assert run(changing, what, at, True) == len(at) * ("keep" in what)


def test_a_phase_that_would_change_data_twice_is_refused():
    def relax(world, u):
        u.local += 1
        list(world.steps(3, name="sweeps"))

    with pytest.raises(dpm.UsageError, match="the phase 'relax' changes array 'u' before the loop"):
        run(lambda w: w.phase("relax", relax, w.array("u", 8)), schedule={("sweeps", 1): OTHER})


def test_later_entries_get_a_copy_of_rank_zeros_value():
    def fn(world):
        value = world.phase("make", lambda world, n: [n + world.rank, world.generation], 5)
        value.append("changed")
        list(world.steps(3))
        return world.comm.allgather(value)

    assert run(fn, schedule={1: N + 1}) == [[5, 0, "changed"]] * (N + 1)


def test_a_phase_that_dpm_refused_can_be_tried_again():
    def fn(world):
        with pytest.raises(TypeError, match="the value of phase 'p' cannot be pickled"):
            world.phase("p", lambda world: (n for n in ()))
        with pytest.raises(TypeError, match="must be a function"):
            world.phase("p", 3)
        value = world.phase("p", lambda world: 1)
        with pytest.raises(dpm.UsageError, match="called twice with the name 'p'"):
            world.phase("p", lambda world: 2)
        return value

    assert run(fn) == 1


def test_an_entry_must_come_back_to_the_inner_loop():
    def fn(world):
        for _ in world.steps(3):
            if world.generation == 0:
                list(world.steps(3, name="inner"))

    with pytest.raises(dpm.UsageError, match="did not come back to the loop 'inner' in 'main'"):
        run(fn, schedule={("inner", 1): OTHER})


@pytest.mark.skipif(N < 2, reason="needs two ranks")
def test_members_must_leave_an_inner_loop_together():
    def fn(world):
        for _ in world.steps(3):
            for i in world.steps(5, name="inner"):
                if i == 2 + (world.rank == 0):
                    break

    with pytest.raises(dpm.UsageError, match="out of step"):
        run(fn)


def test_a_request_reaches_a_job_in_short_inner_loops():
    def fn(world):
        if world.generation == 0 and world.rank == 0:
            world.request_resize(OTHER)
        for _ in world.steps():
            list(world.steps(1, name="inner"))
            if world.generation:
                return world.size

    assert run(fn) == OTHER


def test_a_resize_call_before_an_inner_loop_is_not_repeated():
    def fn(world):
        for t in world.steps(3):
            if t == 1:
                world.grow(1)
            list(world.steps(4, name="inner"))
        return [change.new_size for change in world.history]

    assert run(fn, size=1) == [2]


@pytest.mark.parametrize("change", [0, 100])
@pytest.mark.parametrize("which", [0, 1])
def test_a_declaration_that_moves_data_neither_is_nor_hides_a_change(change, which):
    def body(world):
        u = world.array("u", 4, box=slice(0, 4 * (world.rank == world.size - 1)))
        rows = world.rows("r", lambda: np.zeros(4), owner=lambda r: [world.size - 1] * len(r))
        (u, rows)[which].local += change
        list(world.steps(3, name="inner"))

    with pytest.raises(dpm.UsageError, match="twice") if change else contextlib.nullcontext():
        run(lambda world: world.phase("p", body), size=1, schedule={("inner", 1): 2})


def test_a_phase_that_raised_raises_again_in_a_replay_and_a_handler_may_hold_loops():
    def attempt(world, fails):
        for step in world.steps(4, name="newton" if fails else "picard"):
            world.state().done.append(step)
            if fails and step == 1:
                raise FloatingPointError("diverged")

    def fn(world):
        s = world.state(done=[])
        for _ in world.steps(2):
            try:
                world.phase("first", attempt, True)
            except FloatingPointError:
                world.phase("second", attempt, False)
        return s.done

    assert run(fn, schedule={("picard", 2): OTHER}) == [0, 1, 0, 1, 2, 3] * 2


def test_a_variable_may_hold_another_array_for_each_loop():
    def fn(world):
        fields = {name: world.array(name, 4) for name in "uv"}
        for name, field in fields.items():
            for _ in world.steps(3, name=name):
                field.local += 1
        return [world.comm.allreduce(field.local.sum()) for field in fields.values()]

    assert run(fn, schedule={("v", 1): OTHER}) == [12, 12]
