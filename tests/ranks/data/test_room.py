"""A resize of large arrays that is seen coming fills memory that was made ready before."""

import time

import dpm
import numpy as np
import pytest
from dpm._driver import foresight
from mpi4py import MPI

N = MPI.COMM_WORLD.size
SHAPE = 1001, 300
pytestmark = pytest.mark.skipif(N == 1, reason="it needs parked processes")


@pytest.fixture(autouse=True)
def little_is_large(monkeypatch):
    monkeypatch.setattr(foresight, "_LEAST_BYTES", 1000)
    monkeypatch.setattr(foresight, "_BYTES_PER_SECOND", 1000)


def numbers(start, stop):
    return np.arange(SHAPE[0] * SHAPE[1]).reshape(SHAPE)[start:stop]


def resize(world, ask):
    u = world.array("u", SHAPE, np.int64, halo=2, periodic=True, init=numbers)
    for step in world.steps():
        if world.history:
            break
        if step == 3:
            ask(world)
        u.local += 1
        time.sleep(0.002)
    u.update_halo()
    wanted = numbers(0, None).take(range(u.start - 2, u.stop + 2), axis=0, mode="wrap")
    assert (u.padded == wanted + world.history[0].step).all()
    return world.history[0].step, world.comm.allgather(not u.padded.flags.owndata)


@pytest.mark.parametrize(("old", "new"), [(1, N), (N, N - 1)])
@pytest.mark.parametrize("way", ["wait=False", "request", "schedule", "at once"])
def test_each_way_to_resize(old, new, way):
    def ask(world):
        if way == "request":
            return world.rank or world.request_resize(new)
        return way == "schedule" or world.resize(new, wait=way == "at once")

    schedule = {200: new} if way == "schedule" else None
    options = {"size": old, "schedule": schedule, "leavers": "park", "result": "all"}
    step, had_room = dpm.run(resize, ask, **options)
    assert had_room == [way != "at once"] * new
    assert step == {"schedule": 200, "at once": 4}.get(way, step)


def test_a_later_resize_replaces_one_that_is_held():
    def ask(world):
        world.resize(N - 1 or 3, wait=False)
        world.resize(N)

    assert dpm.run(resize, ask, size=1, result="all") == (4, [False] * N)


def test_without_memory_to_spare_it_resizes_all_the_same(monkeypatch):
    monkeypatch.setattr("dpm._core.can_spare", lambda count: False)
    _, had_room = dpm.run(resize, lambda world: world.resize(N, wait=False), size=1, result="all")
    assert had_room == [False] * N
