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
