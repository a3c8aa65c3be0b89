"""A scheduler's warning, after the steps have become slow."""


def test_a_warning_saves_within_three_steps_of_slowing_down(launcher):
    script = """
        import os, signal, time, dpm

        def fn(world):
            for step in world.steps(2104):
                if step == 2100 and world.rank == 1:
                    os.kill(os.getpid(), signal.SIGTERM)
                if step >= 2100 and world.rank == 1:
                    time.sleep(0.3)
                world.comm.Barrier()

        dpm.run(fn, checkpoint="saved")
    """
    assert "dpm: saved step 210" in launcher.python(script, status=75).stderr
