"""What a plain MPI program takes from its launch is not true of a job that has resized."""

import dpm
import pytest
from changes import SIZE
from mpi4py import MPI

me, npes = MPI.COMM_WORLD.Get_rank(), MPI.COMM_WORLD.Get_size()
IS_ROOT = me == 0
LAUNCHED = MPI.COMM_WORLD.size
rank = MPI.COMM_WORLD.rank
GROW = {"schedule": {3: SIZE + 1}}


def idle(world):
    for _ in world.steps(4):
        pass


def sum_over_the_launch(value):
    return MPI.COMM_WORLD.allreduce(value)


@pytest.mark.parametrize(
    ("use", "named"),
    [
        (lambda world: sum_over_the_launch(1), r"`MPI.COMM_WORLD` \(line \d+ of test_launch_v"),
        (lambda world: range(me, 100, world.size), r"`me` \(line 8 of"),
        (lambda world: range(world.rank, 100, npes), "`npes`"),
        (lambda world: 100 // LAUNCHED, "`LAUNCHED`"),
        (lambda world: IS_ROOT, "`IS_ROOT`"),
    ],
)
def test_it_is_refused_if_the_job_resizes_and_not_otherwise(use, named, folder):
    def fn(world):
        idle(world)
        use(world)
        return "done"

    with pytest.raises(dpm.UsageError, match=named):
        dpm.run(fn, **GROW)
    assert dpm.run(fn, checkpoint=folder, checkpoint_every=2, result="all") == "done"


def test_it_is_refused_at_once_if_the_world_starts_at_another_size():
    with pytest.raises(dpm.UsageError, match=r"`MPI\.COMM_WORLD`"):
        dpm.run(lambda world: sum_over_the_launch(1), size=SIZE - 1 or 2)


def test_a_global_that_the_function_sets_and_a_problem_sized_by_the_launch_are_right():
    def fn(world):
        global rank
        rank = world.rank
        u = world.array("u", 4 * LAUNCHED)
        idle(world)
        return world.comm.gather(rank), u.shape

    assert dpm.run(fn, result="all", **GROW) == ([*range(SIZE + 1)], (4 * SIZE,))


def test_scratch_says_that_the_launch_is_meant():
    def fn(world):
        world.scratch("MPI.COMM_WORLD")
        idle(world)
        return MPI.COMM_WORLD.size

    assert dpm.run(fn, result="all", **GROW) == SIZE
