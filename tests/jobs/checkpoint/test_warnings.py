"""A scheduler's signals, whenever they come and whichever processes they reach."""

import os
import signal
import sys

import psutil
import pytest
from support import DPM, ROOT, wait_for

PLATE = ROOT / "tests/plate.py"


@pytest.mark.parametrize("flags", [[], ["--recover"]])
def test_sigterm_to_every_process_at_once_saves_and_stops(launcher, flags):
    job = launcher.start([*DPM, "run", *flags, "-n", 2, PLATE, "size=3, checkpoint='saved'"])
    assert len(job.stdout.readline().split()) == 3
    for process in [psutil.Process(job.pid), *psutil.Process(job.pid).children(recursive=True)]:
        process.terminate()
    assert "and stopped, as asked" in launcher.finish(job, status=75).stderr
    (launcher.folder / "stop").touch()
    done = launcher.python(PLATE, "checkpoint='saved'", n=None)
    assert done.stdout.endswith("right\n") and "resuming from" in done.stderr


@pytest.mark.parametrize(
    ("how", "imports"), [("dpm run", "os"), ("dpm run", "dpm"), ("mpiexec", "dpm")]
)
def test_a_warning_before_the_run_is_heeded_in_it(launcher, how, imports):
    script = f"""
        import os, time, {imports}

        open(f"{{os.getpid()}}.waits", "w").close()
        while not os.path.exists("warned"):
            time.sleep(0.01)
        time.sleep(0.5)  # in which the signal would kill this process

        import dpm

        def endless(world):
            for _ in world.steps():
                time.sleep(0.01)

        dpm.run(endless, checkpoint="saved")
    """
    start, n = ([sys.executable], 2) if how == "mpiexec" else ([*DPM, "run", "-n", 2], None)
    job = launcher.start([*start, launcher.write(script)], n)
    wait_for(lambda: len(list(launcher.folder.glob("*.waits"))) == 2)
    os.kill(job.pid, signal.SIGUSR1)
    (launcher.folder / "warned").touch()
    assert "and stopped, as asked" in launcher.finish(job, status=75).stderr


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 75), (signal.SIGINT, 130)])
@pytest.mark.parametrize("moment", ["sitecustomize", "slow"])
def test_a_job_saves_while_a_newcomer_is_starting(launcher, number, status, moment):
    """The newcomer waits, as Python starts or among its imports, until the members have heard."""
    waiting = """
        import os, time

        if os.path.exists("growing"):
            open("waiting", "w").close()
            while not os.path.exists("heard"):
                time.sleep(0.01)
    """
    script = """
        import pathlib, signal, time, dpm, slow
        from support import wait_for

        def grow(world):
            for step in world.steps():
                if step == 1:
                    pathlib.Path("growing").touch()
                    world.resize(2, wait=False)
                    job = world._entry.job
                    wait_for(lambda: job.owes_interrupt() or dpm._core.is_warned_by(signal.SIGTERM))
                    time.sleep(0.2)  # in which the signal would kill the newcomer
                    pathlib.Path("heard").touch()
                    world.resize(2)
            return slow

        dpm.run(grow, checkpoint="saved")
    """
    launcher.write("", "slow.py")
    launcher.write(waiting, f"{moment}.py")
    env = {"PYTHONPATH": f"{launcher.folder}:{ROOT / 'tests'}"}
    job = launcher.start([*DPM, "run", "-n", 1, launcher.write(script)], env=env)
    wait_for((launcher.folder / "waiting").exists)
    job.send_signal(number)
    assert "dpm: saved" in launcher.finish(job, status=status).stderr


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 75), (signal.SIGINT, 130)])
def test_a_step_that_runs_other_processes_ends_and_is_saved(launcher, number, status):
    script = """
        import multiprocessing, signal, subprocess, dpm

        def fn(world):
            for step in world.steps():
                subprocess.run("touch running; sleep 0.3", shell=True, check=True)
                child = multiprocessing.get_context("fork").Process(target=signal.pause)
                child.start()
                while child.is_alive():
                    child.terminate()
                    child.join(0.1)

        dpm.run(fn, checkpoint="saved")
    """
    job = launcher.start([*DPM, "run", "-n", 1, launcher.write(script)])
    wait_for((launcher.folder / "running").exists)
    job.send_signal(number)
    assert "dpm: saved" in launcher.finish(job, status=status).stderr


LONG_STEPS = """
    import pathlib, sys, time, dpm

    def fn(world):
        for step in world.steps():
            if step == 1:
                pathlib.Path("begun").touch()
            time.sleep(float(sys.argv[1 + min(step, 1)]))
            world.comm.Barrier()

    dpm.run(fn, checkpoint="saved")
"""


@pytest.mark.parametrize(("seconds", "status"), [((2.5, 2.5), 75), ((0.1, 1000), 143)])
def test_sigterm_waits_for_long_steps_but_not_for_a_stuck_one(launcher, seconds, status):
    words = [*DPM, "run", "-n", 2, launcher.write(LONG_STEPS), *seconds]
    job = launcher.start(words, env={"DPM_GRACE": "0.1"})
    wait_for((launcher.folder / "begun").exists)
    job.terminate()
    launcher.finish(job, status)
    assert (launcher.folder / "saved/dpm-000001").exists() == (status == 75)
