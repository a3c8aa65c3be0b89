import itertools

import dpm
import numpy as np
import pytest
from hypothesis import strategies as st
from mpi4py import MPI
from support import together

N = MPI.COMM_WORLD.size
DTYPES = ["u1", "i4", "f8", "c16", ">i2", "M8[s]", "U3", [("a", "i1"), ("b", "f8", 2)]]


@st.composite
def layouts(draw):
    shape = tuple(draw(st.lists(st.integers(0, 9), min_size=1, max_size=3)))
    axis = draw(st.integers(-len(shape), len(shape) - 1))
    widest = max(shape[axis] // N, min(shape[axis], 1))
    return {
        "shape": shape,
        "dtype": draw(st.sampled_from(DTYPES)),
        "axis": axis,
        "halo": draw(st.integers(0, widest)),
        "periodic": draw(st.booleans()),
    }


def numbered(shape, dtype):
    return (np.arange(np.prod(shape, dtype=int)).reshape(shape) % 250 + 1).astype(dtype)


def check_blocks(world, layout):
    axis, halo = layout["axis"], layout["halo"]
    whole = numbered(layout["shape"], layout["dtype"])
    length = whole.shape[axis]
    u = world.array("u", **layout, init=lambda start, stop: whole.take(range(start, stop), axis))

    # Mark the outer ghost cells, which no neighbour can restore.
    mark = np.full_like(whole.take(range(halo), axis), np.array(77).astype(layout["dtype"]))
    low, high = whole.take(range(length - halo, length), axis), whole.take(range(halo), axis)
    padded = np.concatenate([low, whole, high] if layout["periodic"] else [mark, whole, mark], axis)
    rows = np.moveaxis(u.padded, axis, 0)
    if world.generation == 0 and halo and not layout["periodic"]:
        for at_end, ghosts in ((u.start == 0, rows[:halo]), (u.stop == length, rows[-halo:])):
            if at_end:
                assert (ghosts == np.zeros((), whole.dtype)).all()
                ghosts[...] = np.moveaxis(mark, axis, 0)

    for _ in world.steps(6):
        assert u.counts == [len(part) for part in np.array_split(range(length), world.size)]
        assert (u.start, u.stop) == (sum(u.counts[: world.rank]), sum(u.counts[: world.rank + 1]))
        assert u.local.dtype == whole.dtype
        assert np.array_equal(u.local, whole.take(range(u.start, u.stop), axis))
        for _ in range(2):  # ghost cells are right on entry, and after an update
            if u.stop > u.start:
                assert np.array_equal(
                    u.padded, padded.take(range(u.start, u.stop + 2 * halo), axis)
                )
            u.update_halo()
        gathered = u.gather(root=world.size - 1)
        assert np.array_equal(gathered, whole) if world.rank == world.size - 1 else gathered is None
    return [change.new_size for change in world.history]


@together(st.tuples(layouts(), st.lists(st.integers(1, N), min_size=6, max_size=6)), examples=120)
def test_any_layout_survives_any_sizes(example):
    layout, sizes = example
    schedule = dict(enumerate(sizes[1:], 1))
    seen = dpm.run(check_blocks, layout, size=sizes[0], schedule=schedule, result="all")
    assert seen == [new for old, new in itertools.pairwise(sizes) if new != old]


def test_a_layout_survives_spawned_members():
    layout = {"shape": (3, 11, 2), "dtype": "i4", "axis": 1, "halo": 1, "periodic": False}
    sizes = dpm.run(check_blocks, layout, schedule={1: N + 2, 3: 1, 4: N + 1}, result="all")
    assert sizes == [N + 2, 1, N + 1]


def test_fewer_rows_than_members():
    layout = {"shape": (2, 3), "dtype": "f8", "axis": 0, "halo": 1, "periodic": True}
    assert dpm.run(check_blocks, layout, size=1, schedule={2: 4, 4: 3}, result="all") == [4, 3]


def test_halo_update_carries_new_values():
    def fn(world):
        u = world.array("u", 8, int, halo=2, periodic=True)
        for step in world.steps(3):
            u.local = np.arange(u.start, u.stop) + 100 * step
            u.update_halo()
            assert list(u.padded) == [i % 8 + 100 * step for i in range(u.start - 2, u.stop + 2)]
        return u.gather().tolist() if world.rank == 0 else u.gather()

    assert dpm.run(fn, result="all") == list(range(200, 208))


def test_init_runs_once_and_assignment_copies_in_place():
    def fn(world):
        calls = world.tally("calls")
        u = world.array("u", 6, init=lambda start, stop: calls.add(1) or np.ones(stop - start))
        for _ in world.steps(4):
            view = u.local
            u.local = u.local * 2
            u.local += 1
            assert np.shares_memory(view, u.local)
        return calls.total(), u.gather()

    calls, whole = dpm.run(fn, size=2, schedule={1: 1, 2: 2}, leavers="park", result="all")
    assert (calls, whole.tolist()) == (2, [31] * 6)


def test_swap_survives_resizes_at_odd_and_even_steps():
    def fn(world):
        u = world.array("u", 7, init=lambda start, stop: np.arange(start, stop))
        v = world.array("v", 7)
        for _ in world.steps(5):
            v.local = u.local + 1
            u.swap(v)
        return u.gather(), v.gather()

    u, v = dpm.run(fn, size=1, schedule={1: 2, 2: 1, 3: 2}, leavers="park", result="all")
    assert (u.tolist(), v.tolist()) == (list(range(5, 12)), list(range(4, 11)))


def test_swap_needs_equal_declarations():
    def fn(world):
        world.array("u", 4).swap(world.array("v", 4, halo=1))

    with pytest.raises(ValueError, match="must be declared alike"):
        dpm.run(fn)


def test_history_counts_the_bytes_that_change_process():
    def fn(world):
        world.array("u", (12, 10))
        for _ in world.steps(3):
            pass
        return world.history

    grow, shrink = dpm.run(fn, size=1, schedule={1: 3, 2: 2}, result="all")
    assert (grow.step, grow.old_size, grow.new_size, grow.bytes_moved) == (1, 1, 3, 8 * 80)
    # Of 4 + 4 + 4 rows, rank 0 takes 2 from rank 1, and rank 1 takes 4 from rank 2.
    assert (shrink.step, shrink.old_size, shrink.new_size, shrink.bytes_moved) == (2, 3, 2, 6 * 80)
    assert grow.pause > 0 and shrink.pause > 0
