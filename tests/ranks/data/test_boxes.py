"""Arrays on a grid of members, in boxes of their own choice, and in their own memory."""

import itertools

import dpm
import numpy as np
import pytest
from hypothesis import strategies as st
from mpi4py import MPI
from support import together
from tilings import box_of, cuts

N = MPI.COMM_WORLD.size
SIZES = st.lists(st.integers(1, N), min_size=4, max_size=4)
DTYPES = st.sampled_from(["u1", "f8", ">i2", "U3", [("a", "i1"), ("b", "f8", 2)]])
MEMORIES = {
    "dpm's": None,
    "C": lambda shape, dtype: np.zeros(shape, dtype),
    "Fortran": lambda shape, dtype: np.zeros(shape, dtype, "F"),
    "backwards": lambda shape, dtype: np.zeros([2 * n for n in shape], dtype)[
        (slice(None, None, -2),) * len(shape)
    ],
}


def run(fn, *args, **options):
    return dpm.run(fn, *args, result="all", **options)


@st.composite
def ghosted(draw):
    shape = tuple(draw(st.lists(st.integers(0, 6), min_size=1, max_size=3)))
    halo = tuple(draw(st.integers(0, min(length, 3))) for length in shape)
    return shape, draw(DTYPES), halo, tuple(draw(st.booleans()) for _ in shape)


def with_ghosts(shape, dtype, halo, periodic):
    """Every item differs from its neighbours, and the outer ghosts have values of their own."""
    outer = [n + 2 * h * (not wraps) for n, h, wraps in zip(shape, halo, periodic, strict=True)]
    padded = (np.arange(np.prod(outer, dtype=int)).reshape(outer) % 250 + 1).astype(dtype)
    for axis, (length, width) in enumerate(zip(shape, halo, strict=True)):
        if periodic[axis]:
            padded = padded.take(np.arange(-width, length + width), axis, mode="wrap")
    return padded, padded[tuple(slice(h, h + n) for n, h in zip(shape, halo, strict=True))]


def follow(world, u, padded, whole, halo):
    """Check the array through the steps, whatever its layout."""
    own = padded[tuple(slice(s.start, s.stop + 2 * h) for s, h in zip(u.box, halo, strict=True))]
    if world.generation == 0:
        u.padded = own
    for _ in world.steps(4):
        assert (u.shape, u.dtype) == (whole.shape, whole.dtype)
        assert np.array_equal(u.local, whole[u.box])
        if u.local.size:
            assert np.array_equal(u.padded, own)
            spoil_inner_ghosts(u, whole.shape, halo)
        u.update_halo()
        assert not u.local.size or np.array_equal(u.padded, own)
        assert np.array_equal(world.comm.bcast(u.gather()).astype(whole.dtype), whole)
    holders = np.full(whole.shape, -1)
    for rank, box in enumerate(world.comm.allgather(u.box)):
        holders[box] = rank
    return holders


def spoil_inner_ghosts(u, shape, halo):
    for axis, (side, length, width) in enumerate(zip(u.box, shape, halo, strict=True)):
        along = u.padded.swapaxes(0, axis)
        along[max(width - side.start, 0) : width] = np.zeros((), u.dtype)
        along[len(along) - width :][: length - side.stop] = np.zeros((), u.dtype)


def on_a_grid(world, array, order):
    shape, dtype, halo, periodic = array
    axes = tuple(axis for axis in order if axis < len(shape)) or (0,)
    halo = tuple(width * (axis in axes) for axis, width in enumerate(halo))
    padded, whole = with_ghosts(shape, dtype, halo, periodic)
    widths, wraps = ([values[axis] for axis in axes] for values in (halo, periodic))
    u = world.array("u", shape, dtype, axes, widths, wraps)
    holders = follow(world, u, padded, whole, halo)
    assert (u.start, u.stop) == tuple(
        zip(*((u.box[a].start, u.box[a].stop) for a in axes), strict=True)
    )
    assert np.prod(u.grid) == world.size and len(u.grid) == len(axes)
    if whole.size:
        assert np.array_equal(u.owner(*np.indices(shape)[list(axes)]), holders)


@together(st.tuples(ghosted(), st.lists(st.integers(0, 2), unique=True), SIZES), examples=80)
def test_any_grid_survives_any_sizes(example):
    array, order, sizes = example
    run(on_a_grid, array, order, size=sizes[0], schedule=dict(enumerate(sizes[1:], 1)))


def in_boxes(world, array, choices):
    shape, dtype, halo, periodic = array
    padded, whole = with_ghosts(*array)
    plan, memory = choices[world.generation % len(choices)]
    world.scratch("buffer", "own")  # which follow the generation's choice
    box, make = box_of(shape, plan, world.size, world.rank), MEMORIES[memory]
    extents = [side.stop - side.start + 2 * h for side, h in zip(box, halo, strict=True)]
    buffer = make and make(extents, dtype)
    u = world.array("u", shape, dtype, halo=halo, periodic=periodic, box=box, buffer=buffer)
    assert u.box == box and (buffer is None or not buffer.size or u.padded is buffer)
    try:
        holders = follow(world, u, padded, whole, halo)
        assert np.array_equal(u.owner(*np.indices(shape)), holders)
    finally:
        if buffer is not None:
            buffer[...] = np.zeros((), dtype)  # as a library might, when it frees the memory


CHOICES = st.lists(st.tuples(cuts(), st.sampled_from(list(MEMORIES))), min_size=4, max_size=4)


@together(st.tuples(ghosted(), CHOICES, SIZES), examples=120)
def test_any_boxes_in_any_memory_survive_any_sizes(example):
    array, choices, sizes = example
    run(in_boxes, array, choices, size=sizes[0], schedule=dict(enumerate(sizes[1:], 1)))


def test_boxes_survive_spawned_members():
    array = (5, 4), "f8", (1, 2), (True, False)
    choices = [([(0, 0.3), (1, 0.6)], memory) for memory in MEMORIES]
    run(in_boxes, array, choices, schedule={1: N + 2, 2: 1, 3: N + 1})


@pytest.mark.skipif(N < 4, reason="needs four ranks")
@pytest.mark.parametrize(
    ("shape", "grid"), [((8, 8), (2, 2)), ((100, 4), (4, 1)), ((4, 100), (1, 4)), ((1, 9), (1, 4))]
)
def test_the_grid_cuts_the_least(shape, grid):
    assert run(lambda world: world.array("u", shape, axis=(0, 1)).grid, size=4) == grid


def test_in_a_grow_no_item_of_a_box_is_sent_twice():
    def fn(world):
        ends = [0, 12] if world.size == 1 else [0, 0, 12]  # the newcomer takes everything
        u = world.array("u", 12, box=slice(*ends[world.rank : world.rank + 2]))
        w = world.array("w", 12, box=slice(0, 12 * (world.rank == 0)))
        list(world.steps(2))
        return u.counts, w.counts, world.history[0].bytes_moved

    assert run(fn, size=1, schedule={1: 2}) == ([(0,), (12,)], [(12,), (0,)], 12 * 8)


def test_a_layout_may_change_at_each_entry_and_boxes_within_one():
    whole = np.arange(24.0).reshape(4, 6)

    def fn(world):
        layout = [{"axis": 1}, {"axis": (0, 1), "halo": 1}, {"halo": 1, "periodic": True}]
        u = world.array("u", (4, 6), **layout[world.generation])
        if world.generation == 0:
            u.local = whole[u.box]
        for step in world.steps(3):
            box = box_of((4, 6), [(step % 2, 0.5)], world.size, world.rank)
            w = world.array("w", (4, 6), box=box, init=lambda a, b: whole[tuple(map(slice, a, b))])
            assert np.array_equal(u.local, whole[u.box]) and np.array_equal(w.local, whole[box])
        return u.padded[0].tolist()

    assert run(fn, size=1, schedule={1: 2, 2: 1}) == whole[-1].tolist()


def test_a_function_gives_the_present_buffer():
    def fn(world):
        box = slice(0, 4 * (world.rank == 0))
        now = np.zeros(box.stop, np.int32)
        u = world.array("u", 4, box=box, buffer=lambda: now)
        for _ in world.steps(5):
            now = now + 1
        return u.dtype, world.comm.bcast(u.gather()).tolist()

    assert run(fn, size=1, schedule={1: 2, 4: 1}) == (np.int32, [5] * 4)


def test_init_fills_a_buffer_only_the_first_time():
    def fn(world):
        mine = np.full(3 * (world.rank == 0), -1.0)
        world.array("u", 3, box=slice(len(mine)), buffer=mine, init=lambda a, b: np.arange(*a, *b))
        for _ in world.steps(2):
            mine *= 2
        return mine.tolist()

    assert run(fn, size=1, schedule={1: 2}) == [0, 4, 8]


@pytest.mark.parametrize("is_a_view", [False, True])
def test_a_buffers_variable_that_gets_another_array_is_named(is_a_view):
    def fn(world):
        mine = np.zeros(4 + is_a_view)
        world.array("u", 4, buffer=mine[1:] if is_a_view else mine)
        for _ in world.steps(5):
            mine = mine + 1

    with pytest.raises(dpm.UsageError, match="the steps change `mine`"):
        run(fn, size=1, schedule={3: 2})


def read_only(array):
    array.flags.writeable = False
    return array


WHOLE, NOTHING = (slice(0, 4), slice(0, 6)), (slice(0, 0), slice(0, 0))


@pytest.mark.parametrize(
    ("given", "kind", "words"),
    [
        ({"box": (slice(0, 4), slice(0, 4))}, ValueError, r"'u'.*gap: no rank holds \[0:4, 4:6\]"),
        ({"box": (slice(0, 5), slice(0, 6))}, ValueError, r"\[0:5, 0:6\], but axis 0 runs from"),
        ({"box": (slice(3, 1), slice(0, 6))}, ValueError, r"is \[3:1, 0:6\]"),
        ({"box": (slice(-1, 4), slice(0, 6))}, ValueError, "must be at least 0, not -1"),
        ({"box": (slice(0, 4, 2), slice(0, 6))}, ValueError, "without a step"),
        ({"box": (slice(0, 4.0), slice(0, 6))}, TypeError, "must be an integer, not 4.0"),
        ({"box": slice(0, 4)}, ValueError, "a slice for each of its 2 axes, not 1"),
        ({"box": ((0, 4), (0, 6))}, TypeError, "must be a tuple of slices"),
        ({"axis": 1}, ValueError, "takes no axis="),
        ({"halo": (1, 1, 1)}, ValueError, "one for each of 2 split axes"),
        ({"halo": 5}, ValueError, "is 5, but axis 0 has length 4"),
        ({"buffer": np.zeros((6, 4))}, ValueError, r"\(6, 4\), but the block has shape \(4, 6\)"),
        ({"buffer": np.zeros((4, 6), "f4"), "dtype": float}, ValueError, "has the dtype float32"),
        ({"buffer": read_only(np.zeros((4, 6)))}, ValueError, "is read-only"),
        ({"buffer": [[0.0] * 6] * 4}, TypeError, "must be an array, not list"),
    ],
)
def test_one_members_bad_box_or_buffer_raises_on_all_and_nothing_is_lost(given, kind, words):
    def fn(world):
        is_last = world.rank == world.size - 1
        good = {"box": WHOLE if is_last else NOTHING}
        for _ in range(2):  # before the array exists, and after
            with pytest.raises(kind, match=words):
                world.array("u", (4, 6), **good | (given if is_last else {}))
            u = world.array("u", (4, 6), **good)
            u.local += 1
        return world.comm.bcast(u.gather()).sum()

    assert run(fn) == 48


@pytest.mark.skipif(N < 2, reason="needs two ranks")
def test_an_overlap_is_named():
    with pytest.raises(ValueError, match=r"ranks 0 and 1 overlap in \[3:5\]"):
        run(lambda world: world.array("u", 8, box=[slice(5), slice(3, 8)][world.rank]), size=2)


def test_what_an_array_tells_of_itself():
    def fn(world):
        u = world.array("u", (4, 6), "f4", axis=(1, 0), halo=(2, 0), periodic=(True, False))
        assert u.owner(-1, 3) == u.owner(5, 3) == 0 and u.owner([], []).shape == (0,)
        for indices, kind, words in [
            ((0, 4), ValueError, "got 4, but axis 0 has length 4"),
            ((0.5, 0), TypeError, "needs integers"),
            ((0,), TypeError, "each of its 2 split axes, not 1"),
        ]:
            with pytest.raises(kind, match=words):
                u.owner(*indices)
        return repr(u), u.padded.shape, u.stop

    spec = "(4, 6), float32, axis=(1, 0), halo=(2, 0), periodic=(True, False)"
    assert run(fn, size=1) == (f"<dpm array 'u' ({spec}): rank 0 has [0:4, 0:6]>", (4, 10), (6, 4))


@pytest.mark.parametrize("axis", [(), (0, 0), (0, -2), (0, 2)])
def test_each_split_axis_is_listed_once(axis):
    with pytest.raises(ValueError, match="the axis of array 'u' must"):
        run(lambda world: world.array("u", (4, 6), axis=axis))


def test_grids_swap_and_buffers_do_not():
    def fn(world):
        u, v = (world.array(name, (4, 4), axis=(0, 1)) for name in "uv")
        w = world.array("w", (4, 4), axis=(0, 1), buffer=np.zeros(u.local.shape))
        u.local = 1
        u.swap(v)
        with pytest.raises(ValueError, match="swap the buffers yourself"):
            u.swap(w)
        return [world.comm.allreduce(array.local.sum()) for array in (u, v)]

    assert run(fn) == [0, 16]


def test_many_arrays_move_together():
    def fn(world):
        shapes = itertools.product([1, 7, 40_000], [1, 3])
        arrays = [world.array(str(shape), shape, axis=(0, 1)) for shape in shapes]
        for _ in world.steps(3):
            for number, array in enumerate(arrays):
                array.local += number + np.arange(array.shape[0])[array.box[0], None]
        return all(
            (a.local == 3 * (number + np.arange(a.shape[0])[a.box[0], None])).all()
            for number, a in enumerate(arrays)
        )

    assert run(fn, size=1, schedule={1: N + 1, 2: max(N - 1, 1)})


def test_ghosts_are_fresh_after_a_grow_that_moves_nothing():
    def fn(world):
        u = world.array("u", 4, halo=1, periodic=True, box=slice(0, 4 * (world.rank == 0)))
        for step in world.steps(2):
            u.local += step == 0
        return u.padded.tolist()

    assert run(fn, size=1, schedule={1: 2}) == [1] * 6


@pytest.mark.skipif(N < 2, reason="needs two ranks")
def test_without_boxes_all_members_or_none_give_a_buffer():
    with pytest.raises(ValueError, match=r"different arguments.*buffer="):
        run(lambda world: world.array("u", 1, buffer=None if world.rank else np.zeros(1)))


@pytest.mark.parametrize(("dtype", "halo"), [("u1", 3), ("f8", 1), ("f8", 2)])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_large_faces_arrive_in_memory_of_any_order(axis, dtype, halo):
    shape = [140, 150]
    shape.insert(axis, 4 * N)
    whole = (np.arange(np.prod(shape)) % 251).astype(dtype).reshape(shape)
    wrapped = np.pad(whole, [(halo * (it == axis),) * 2 for it in range(3)], "wrap")

    def fn(world):
        rows = range(4 * world.rank, 4 * world.rank + 4 + 2 * halo)
        wanted = wrapped.take(rows, axis)
        buffer = np.zeros_like(wanted, order="CF"[world.rank % 2])
        u = world.array("u", shape, dtype, axis=axis, halo=halo, periodic=True, buffer=buffer)
        u.local = whole[u.box]
        u.update_halo()
        assert np.array_equal(buffer, wanted)

    dpm.run(fn)
