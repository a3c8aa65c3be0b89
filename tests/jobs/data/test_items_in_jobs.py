"""Items through a recovery, a handover and a cluster."""

import dpm
import pytest
from dpm import _core
from support import DPM, without_banner

BONDS = """
    import os, sys, dpm, numpy as np

    def grow_bonds(world, fate):
        ids = np.random.default_rng(world.size).permutation(50)[world.rank :: world.size] << 40
        offsets = np.append(0, np.cumsum(ids % 3))
        bonds = np.zeros(offsets[-1])
        get, put = lambda: (offsets, bonds), lambda values: np.copyto(bonds, values[1])
        world.items("bonds", lambda: ids, get, put)
        for step in world.steps(20):
            bonds += np.repeat(ids >> 40, ids % 3)
            if step == 9 and fate == "move":
                world.grow(1, "host1")
            if step == 9 and fate == "die" and world.id == 1 and not os.access("died", os.F_OK):
                os.mkdir("died")
                os.kill(os.getpid(), 9)
        return world.comm.allreduce(int(bonds @ np.repeat(ids >> 40, ids % 3)))

    options = dict(size=2, schedule={5: 3}, checkpoint="saved", checkpoint_every=7)
    if total := dpm.run(grow_bonds, sys.argv[1], **options):
        print(total)
"""
TOTAL = sum(20 * n * n * ((n << 40) % 3) for n in range(50))


def test_they_outlive_a_death(launcher):
    done = launcher.run([*DPM, "run", "--recover", "-n", 3, launcher.write(BONDS), "die"], n=None)
    assert int(without_banner(done.stdout)) == TOTAL
    assert ("in place" if _core.has_fault_tolerance() else "launching again") in done.stderr


@pytest.mark.slow
def test_they_are_handed_over(network):
    done = network.run(*DPM, "run", "-n", 3, network.launcher.write(BONDS), "move")
    assert int(done.stdout) == TOTAL and "handed over" in done.stderr


def test_a_set_up_cell_keeps_them_whatever_it_writes_afterwards(here):
    setup = """
        import numpy as np
        ids = np.arange(6)[::-1][world.rank :: world.size]
        x = np.zeros(len(ids))
        world.items("nodes", lambda: ids, lambda: x, lambda values: np.copyto(x, values))
        x[:] = ids
    """
    with dpm.Cluster(2) as cluster:
        cluster.execute(setup, setup=True)
        for size in (3, 1):
            cluster.execute("x *= 2")
            cluster.resize(size)
        assert cluster["x"][0].tolist() == [20, 16, 12, 8, 4, 0]
        cluster.execute("for step in world.steps(4):\n    x += 1\n    world.resize(2)")
        assert [it.tolist() for it in cluster["nodes"]] == [[*range(6)], [*range(4, 28, 4)]]
        with pytest.raises(dpm.UsageError, match="items 'nodes' outlast this job"):
            cluster.run(lambda world: world.items("nodes", list, list, print))
