import os
import time

import dpm
import pytest
from mpi4py import MPI

WORLD = MPI.COMM_WORLD


def test_ranks_that_share_a_clock_agree_exactly():
    clock = dpm.Clock()
    clock.sync()
    assert time.monotonic() - 1e-9 <= clock.now() <= time.monotonic() + 1e-9
    assert (clock.offset, clock.error_bound) == (0, 0)
    places = WORLD.allgather((WORLD.rank, os.uname().nodename, os.getpid(), 0, 0))
    assert clock.offsets() == places


def test_waiting():
    clock = dpm.Clock()
    goal = clock.now() + 0.5
    assert clock.wait_until(goal) and clock.now() >= goal
    assert not clock.wait_until(goal)
    time.sleep(0.02 * WORLD.rank)
    called = clock.now()
    clock.start_together()
    assert clock.now() > WORLD.allreduce(called, MPI.MAX)


@pytest.mark.parametrize("bad", ["1", 10**400], ids=["text", "huge"])
def test_a_bad_argument_on_one_rank_raises_on_all(bad):
    with pytest.raises(ValueError, match="on rank 0, drift_seconds"):
        dpm.Clock(drift_seconds=bad if WORLD.rank == 0 else 0)


def test_history_is_on_the_worlds_clock():
    def fn(world):
        s = world.state(ended=None)
        for step in world.steps(2):
            if step == 0:
                s.ended = world.clock.now()
        assert [row.pid for row in world.clock.offsets()] == [m.pid for m in world.members]
        assert world.comm.allgather(world.history) == [world.history] * world.size
        (change,) = world.history
        return s.ended <= change.time < change.time + change.pause <= world.clock.now()

    assert dpm.run(fn, size=1, schedule={1: 2}, result="all")
