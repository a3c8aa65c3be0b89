"""A new block that lies within its member's old one stays in place, unless that can be seen."""

import gc
import mmap

import dpm
import numpy as np
import pytest
from dpm._data import staying
from mpi4py import MPI

N = MPI.COMM_WORLD.size
SHAPE = 401, 300
WHOLE = np.arange(1, 1 + SHAPE[0] * SHAPE[1]).reshape(SHAPE)
pytestmark = pytest.mark.skipif(N == 1, reason="it needs parked processes")


@pytest.fixture(autouse=True)
def little_is_large(monkeypatch):
    monkeypatch.setattr(staying, "_LEAST_BYTES", 1000)


def grow(world, layout, look):
    """Return what `look` gave in each entry."""
    u = world.array("u", SHAPE, np.int64, **layout)
    seen = world.cached("seen", list)
    for step in world.steps(N):
        if step == 0:
            u.padded = -1
            u.local = WHOLE[u.box]
        seen.append(look(u))
        if step > 0:
            halo = (
                (u.padded.shape[0] - u.local.shape[0]) // 2,
                (u.padded[0].size - u.local[0].size) // 2,
            )
            options = {"mode": "wrap"} if layout.get("periodic") else {"constant_values": -1}
            padded = np.pad(WHOLE, [(it, it) for it in halo], **options)
            index = tuple(
                slice(it.start, it.stop + 2 * more) for it, more in zip(u.box, halo, strict=True)
            )
            assert np.array_equal(u.padded, padded[index])
    return seen


def run(layout, look):
    return dpm.run(
        grow, layout, look, size=1, schedule={n: n + 1 for n in range(1, N)}, result="all"
    )


@pytest.mark.parametrize("periodic", [False, True])
@pytest.mark.parametrize(("axis", "halo"), [(0, 0), (0, 2), (1, 2), ((0, 1), 1)])
def test_the_values_and_the_ghosts_are_right(axis, halo, periodic):
    layout = {"axis": axis, "halo": halo, "periodic": periodic}
    first, second, *_ = run(layout, lambda u: u.padded.ctypes.data)
    assert (first == second) == (axis != 1)


def test_the_rest_of_the_old_block_is_given_back():
    def count_leftovers(u):
        whole = u.padded if u.padded.base is None else u.padded.base
        return int(np.count_nonzero(whole)) - u.padded.size

    assert max(run({}, count_leftovers)) < 2 * mmap.PAGESIZE // WHOLE.itemsize


@pytest.mark.parametrize("hold", [lambda it: it, lambda it: it[1:], memoryview])
def test_a_view_that_outlasts_its_entry_keeps_its_values(hold):
    held = []

    def fn(world):
        u = world.array("u", SHAPE, np.int64, halo=1, init=lambda start, stop: WHOLE[start:stop])
        world.scratch("held")
        for step in world.steps(2):
            if step == 0:
                held.append(hold(u.local))
            else:
                u.local = 0

    dpm.run(fn, size=1, schedule={1: N})
    assert len(held) == (MPI.COMM_WORLD.rank == 0)
    assert all(np.array_equal(it, hold(WHOLE)) for it in held)


def test_a_rehearsal_holds_no_block_past_its_end():
    def fn(world):
        u = world.array("u", SHAPE, halo=1)
        seen, view = world.cached("seen", list), u.local  # so the set-up is rehearsed
        for _ in world.steps(2):
            view += 1
            seen.append(u.padded.ctypes.data)
        return seen

    gc.disable()
    try:
        first, second = dpm.run(fn, size=1, schedule={1: N}, result="all")
    finally:
        gc.enable()
    assert first == second
