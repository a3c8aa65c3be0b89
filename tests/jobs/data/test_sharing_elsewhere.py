"""What state and kept attributes share is shared after a recovery and after a handover too."""

from support import DPM

SCRIPT = """
    import os, pathlib, sys, types, dpm, numpy as np

    def count(world):
        flat = np.zeros(6)
        holder = types.SimpleNamespace(square=flat[:4].reshape(2, 2))
        s = world.state(flat=flat)
        world.keep("holder", holder, "square")
        for step in world.steps(8):
            holder.square += 1
            if step == 5 and sys.argv[1] == "hand over":
                world.grow(1, hosts="host1")
            elif step == 5 and world.rank == 1 and not pathlib.Path("died").exists():
                pathlib.Path("died").touch()
                os.kill(os.getpid(), 9)
            world.comm.Barrier()
        assert s.flat.tolist() == [8, 8, 8, 8, 0, 0]
        return "shared"

    print(dpm.run(count, checkpoint="saved", checkpoint_every=2))
"""


def test_after_a_recovery(launcher):
    done = launcher.run([*DPM, "run", "-n", 2, "--recover", launcher.write(SCRIPT), "die"], n=None)
    assert "shared" in done.stdout
    assert "recovered in place" in done.stderr or "launching again" in done.stderr


def test_after_a_handover(network):
    done = network.run(*DPM, "run", "-n", 2, network.launcher.write(SCRIPT), "hand over")
    assert "shared" in done.stdout and "handed over" in done.stderr, done.stderr
