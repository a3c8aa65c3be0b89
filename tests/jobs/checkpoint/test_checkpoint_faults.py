"""Checkpoints under kills, full disks and a scheduler's signals."""

import os
import shutil
import signal
import subprocess
import sys

import pytest
from mixture import answer
from support import DPM

SCRIPT = """
    import os, subprocess, sys, dpm
    from mixture import mixture

    def each_step(world, step):
        if os.path.exists("endless") and step >= 3:
            if step == 3 and world.rank == 0:
                print("running", flush=True)
            subprocess.run(["sleep", "0.02"], check=os.path.exists("endless/dpm run"))

    {before}
    if result := dpm.run(mixture, {steps}, each_step, checkpoint="saved", {options}):
        print(result)
"""


def script(launcher, steps=10, before="", options="checkpoint_every=3"):
    return launcher.write(SCRIPT.format(steps=steps, before=before, options=options))


def test_a_kill_at_any_file_operation_leaves_a_whole_checkpoint(launcher, with_file_calls):
    """The directory is copied before each operation: that is what a kill there would leave."""
    source = """
        import shutil
        import dpm, file_calls
        from mixture import answer, mixture

        def fn(world):
            return mixture(world, 13), world.history

        def copy(call, path):
            if "saved/dpm-" in path:
                copies.append(shutil.copytree("saved", f"copy{len(copies)}"))

        copies = []
        file_calls.follow(copy)
        dpm.run(fn, checkpoint="saved", checkpoint_every=3)
        steps = []
        for copy in copies:
            result, history = dpm.run(fn, checkpoint=copy, checkpoint_every=6)
            assert result == answer(13)
            steps.append(history[0].step if history else 0)
        print(len(copies) > 50, steps == sorted(steps), sorted(set(steps)))
    """
    done = launcher.python(source, n=1)
    assert done.stdout == "True True [0, 3, 6, 9, 12]\n" and "damaged" not in done.stderr


def test_a_member_killed_in_the_middle_of_a_checkpoint(launcher, with_file_calls):
    kill = "import file_calls; file_calls.follow(lambda _, path: '02.partial/array1-1' in path and "
    launcher.python(script(launcher, before=f"{kill}os.kill(os.getpid(), 9))"), status=None)
    left = sorted(os.listdir(launcher.folder / "saved"))
    assert left == ["dpm-000001", "dpm-000002.partial", "dpm.lock"]
    done = launcher.python(script(launcher), n=3)
    assert done.stdout == answer(10) + "\n" and "dpm-000001, at step 3" in done.stderr
    assert sorted(os.listdir(launcher.folder / "saved")) == ["dpm-000003", "dpm-000004"]


def test_a_full_disk_is_reported_and_leaves_the_last_checkpoint_whole(launcher):
    if subprocess.run(["unshare", "--mount", "true"]).returncode != 0:
        pytest.skip("a small disk needs the right to make mount namespaces")
    (launcher.folder / "saved").mkdir()
    twice = 'mount -t tmpfs -o size=80k none saved && "$@" && ls saved && "$@"'
    job = launcher.command([sys.executable, script(launcher)], 2)
    done = launcher.run(["unshare", "--mount", "sh", "-c", twice, "sh", *job], n=None)
    assert done.stdout.splitlines() == [answer(10), "dpm-000001", answer(10)]
    assert "step 6 was not written ([Errno 28] No space left" in done.stderr
    assert "earlier ones stand" in done.stderr and "dpm-000001, at step 3" in done.stderr


@pytest.mark.parametrize(
    ("number", "how"),
    [(signal.SIGUSR1, "mpiexec"), (signal.SIGUSR1, "dpm run"), (signal.SIGTERM, "dpm run")],
)
def test_a_schedulers_warning_saves_and_stops(launcher, number, how):
    path = script(launcher, 2000, options="size=int(sys.argv[1])")
    words, n = (
        ([sys.executable, path, 3], 2) if how == "mpiexec" else ([*DPM, "run", path, 2], None)
    )
    launcher.write("", f"endless/{how}")
    job = launcher.start(words, n)
    assert job.stdout.readline() == "running\n"
    if how == "mpiexec":
        assert "another job is keeping" in launcher.start(words, 1).communicate()[1]
    job.send_signal(number)
    said = launcher.finish(job, status=75).stderr
    assert said.count("and stopped, as asked") == 1 and "Traceback" not in said
    shutil.rmtree(launcher.folder / "endless")
    done = launcher.python(path, 1, n=1)
    assert done.stdout == answer(2000) + "\n" and "resuming from" in done.stderr


def test_sigterm_ends_a_job_that_cannot_reach_a_step(launcher):
    source = """
        import threading, dpm

        def fn(world):
            # A signal that came before the call would be handled, and wait for a step.
            threading.Timer(0.5, print, ["stuck"], {"flush": True}).start()
            world.comm.recv()

        dpm.run(fn, checkpoint="saved")
    """
    job = launcher.start([sys.executable, launcher.write(source)], env={"DPM_GRACE": "0.5"})
    assert job.stdout.readline() == "stuck\n"
    job.terminate()
    assert "SIGTERM had no effect for 0.5 s" in launcher.finish(job, status=143).stderr


def test_a_warning_after_the_last_step_stops_the_next_run(launcher):
    source = """
        import os, signal, dpm

        print(dpm.run(lambda world: os.kill(os.getpid(), signal.SIGUSR1) or 1, checkpoint="first"))

        def endless(world):
            for _ in world.steps():
                pass

        dpm.run(endless, checkpoint="second")
    """
    done = launcher.python(source, n=None, status=75)
    assert done.stdout == "1\n" and "second/dpm-000001 and stopped" in done.stderr


def test_the_scripts_classes_stay_its_own_beside_a_lambda(launcher):
    source = """
        import enum, dpm

        Phase = enum.Enum("Phase", "HEAT COOL")

        def fn(world):
            items = world.rows("items", lambda: [Phase.HEAT, lambda: Phase.COOL])
            list(world.steps(2))
            return world.generation, items.local[0] is Phase.HEAT, items.local[1]() is Phase.COOL

        print(dpm.run(fn, checkpoint="saved", checkpoint_every=1))
    """
    outputs = [launcher.python(source, n=None).stdout for _ in range(2)]
    assert outputs == ["(0, True, True)\n", "(1, True, True)\n"]
