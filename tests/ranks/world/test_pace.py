"""Steps that become slow: the members must still act within three of them, and at the same one."""

import random
import time

import dpm
import pytest
from mpi4py import MPI

N = MPI.COMM_WORLD.size
MEMBERS = max(N, 2)
FAST_STEPS = 2100  # enough for votes to be 1,024 steps apart
SLOW_SECONDS = 0.2


@pytest.mark.parametrize(
    ("slow_ranks", "between"),
    [
        (range(MEMBERS), lambda world, u: None),
        (range(MEMBERS), lambda world, u: u.update_halo()),
        ([0], lambda world, u: world.comm.Barrier()),
        ([MEMBERS - 1], lambda world, u: world.comm.allreduce(1)),
    ],
    ids=["all alone", "all with halos", "the first", "the last"],
)
def test_a_request_is_met_within_three_steps_of_slowing_down(slow_ranks, between):
    def fn(world):
        u = world.array("u", 8, halo=1)
        for step in world.steps(FAST_STEPS + 4):
            if world.generation:
                break
            if step == FAST_STEPS and world.rank == MEMBERS - 1:
                world.request_resize(1)
            if step >= FAST_STEPS and world.rank in slow_ranks:
                time.sleep(SLOW_SECONDS)
            between(world, u)
        return [change.step for change in world.history]

    (step,) = dpm.run(fn, size=MEMBERS, result="all")
    assert step <= FAST_STEPS + 3


def test_members_that_slow_down_apart_act_soon_after_the_foremost():
    def fn(world):
        for step in world.steps(FAST_STEPS + 8):
            if world.generation:
                break
            if step == FAST_STEPS and world.rank == 0:
                world.request_resize(1)
            if step >= FAST_STEPS + 3 * (world.rank % 2):
                time.sleep(SLOW_SECONDS)
        return [change.step for change in world.history]

    (step,) = dpm.run(fn, size=MEMBERS, result="all")
    assert step <= FAST_STEPS + 3 + 3


@pytest.mark.parametrize("coupling", ["none", "chain", "barrier", "total"])
def test_pauses_anywhere_leave_the_members_in_step(coupling):
    """Each member pauses at steps of its own, for about as long as it takes to be recalled."""

    def fn(world):
        count, comm = world.tally("count"), world.comm
        draws = random.Random(f"{world.id} {world.generation}")
        world.scratch("draws")
        for name in "ab":
            for step in world.steps(3000, name):
                if draws.random() < 1 / (500 * MEMBERS):
                    time.sleep(draws.uniform(0.03, 0.08))
                if coupling == "chain" and world.rank > 0:
                    assert comm.recv(source=world.rank - 1) == step
                if coupling == "chain" and world.rank < world.size - 1:
                    comm.send(step, world.rank + 1)
                if coupling == "barrier":
                    comm.Barrier()
                if coupling == "total" and step % 100 == 0:
                    count.total()
                count.add(world.rank == 0)
        return count.total()

    schedule = {("a", 2500): 1, ("b", 500): MEMBERS}
    assert dpm.run(fn, size=MEMBERS, schedule=schedule, leavers="park", result="all") == 6000
