"""Grids, buffers, hooks, nested loops and keywords in a cluster."""

from concurrent.futures import CancelledError

import dpm
import numpy as np
import pytest
from medley import answer, medley
from support import wait_for


@pytest.fixture
def cluster(here):
    with dpm.Cluster(2) as made:
        yield made


def test_a_job_with_everything_is_resized_in_its_inner_loop_and_can_run_again(cluster):
    def resize(world, number):
        if number in (1, 6):
            world.resize(3 if number == 1 else 2)

    assert cluster.run(medley, kwargs={"each_step": resize}) == answer()
    assert cluster.submit(medley, kwargs={"each_step": None}).result(60) == answer()
    assert [change.new_size for change in cluster.history] == [3, 2]


def test_set_up_code_keeps_a_buffer_and_attributes_between_cells(cluster):
    setup = """
        import types, numpy as np
        mine = np.zeros(len(np.array_split(range(6), world.size)[world.rank]))
        u = world.array("u", 6, buffer=mine)
        world.keep("it", it := types.SimpleNamespace(t=0), "t")
    """
    cluster.execute(setup, setup=True)
    for size in (3, 1):
        cluster.execute("mine += 1; it.t += 1")
        cluster.resize(size)
    assert (cluster["mine"][0].tolist(), cluster["it.t"]) == ([2] * 6, [2])
    with pytest.raises(dpm.UsageError, match="array 'u' outlasts this call"):
        cluster.run(lambda world: world.array("u", 6, buffer=np.zeros(6)))
    cluster.execute("world.drop('u'); u = world.array('u', (2, 2), axis=(0, 1))")
    assert cluster["u.shape"] == [(2, 2)]


def test_a_jobs_hooks_end_with_it(cluster, here):
    mark = here.folder / "ran"
    cluster.run(lambda world: world.before_save(mark.touch))
    cluster.resize(1)
    assert not mark.exists()


def test_code_in_a_phase_can_be_interrupted(cluster, here):
    mark = here.folder / "started"

    def spin(world):
        while True:
            mark.touch()

    cluster["kept"] = 1
    future = cluster.submit(lambda world: world.phase("spin", spin))
    wait_for(mark.exists)
    cluster.interrupt()
    with pytest.raises(CancelledError):
        future.result(60)
    assert cluster["kept"] == [1, 1]


def test_set_up_code_for_a_dropped_array_does_not_hide_the_new_one(cluster):
    cluster.execute("u = world.array('u', 4)", setup=True)
    cluster.execute("world.drop('u'); world.array('u', 6).local = 1")
    cluster.resize(1)
    assert cluster["u.local"][0].tolist() == [1] * 6
