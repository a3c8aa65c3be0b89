"""A job that advances is never given up on, and one that does not is."""

import re

import pytest
from dpm import _core
from support import DPM, needs, wait_for, without_banner

in_place = needs(_core.has_fault_tolerance(), "a way to outlive a death")

# The member of that rank dies at each of those steps, once or every time.
SCRIPT = """
    import ast, os, pathlib, sys, dpm

    rank, deaths, is_once, options = ast.literal_eval(sys.argv[1])

    def count(world):
        u = world.array("u", 10)
        for step in world.steps(200):
            mark = pathlib.Path(f"died-{step}")
            if world.rank == rank and step in deaths and not (is_once and mark.exists()):
                mark.touch()
                os.kill(os.getpid(), 9)
            u.local += world.comm.allreduce(1) / world.size
        return world.comm.allreduce(u.local.sum())

    if total := dpm.run(count, size=2, **options):
        print(total)
"""


def run(launcher, flags, rank, deaths, is_once, status=0, **options):
    words = [*DPM, "run", "--recover", *flags, launcher.write(SCRIPT)]
    done = launcher.run([*words, (rank, deaths, is_once, options)], n=None, status=status)
    assert without_banner(done.stdout) == "2000.0\n" * (status == 0), done.stderr
    return done.stderr


@in_place
def test_closely_spaced_deaths_are_each_repaired_with_one_line(launcher):
    deaths = list(range(20, 200, 20))
    said = run(launcher, ["-n", 6, "--relaunches", 0], 1, deaths, True)
    form = r"dpm: rank 1 \(pid \d+ on \S+\) died, and the job has recovered in place, at step (\d+)"
    steps = re.findall(form, said)
    assert len(steps) == said.count("dpm: ") == len(deaths) and "Traceback" not in said, said
    # How far apart the snapshots are depends on the clock, but no repair goes further back.
    assert steps == sorted(steps, key=int) and len(set(steps)) > len(deaths) / 2


def test_each_new_checkpoint_restores_the_relaunches(launcher):
    saving = {"checkpoint": "saved", "checkpoint_every": 10}
    said = run(launcher, ["-n", 2, "--relaunches", 1], 0, [15, 25, 35], True, **saving)
    assert said.count("launching again (1 of 1)") == 3


@pytest.mark.parametrize("saving", [{}, {"checkpoint": "saved", "checkpoint_every": 10}])
def test_a_death_at_the_same_step_ends_the_job(launcher, saving):
    said = run(launcher, ["-n", 2, "--relaunches", 1], 0, [15], False, status=1, **saving)
    assert said.count("launching again") == 1
    assert "giving up, since the last relaunch has saved no progress" in said


@in_place
def test_a_death_before_the_first_step_after_a_shrink_is_repaired(launcher):
    script = """
        import os, dpm

        def count(world):
            u = world.array("u", 8)
            if world.size == 2 and world.rank == 1 and not os.path.exists("died"):
                open("died", "w").close()
                os.kill(os.getpid(), 9)
            for _ in world.steps(6):
                u.local += 1
            return world.size, world.comm.allreduce(u.local.sum())

        if result := dpm.run(count, schedule={3: 2}, leavers="park"):
            print(*result)
    """
    words = [*DPM, "run", "--recover", "--relaunches", 0, "-n", 4, launcher.write(script)]
    assert launcher.run(words, n=None).stdout == "2 48.0\n"


@pytest.mark.slow
def test_no_death_during_a_resize_waits_for_the_grace(launcher):
    script = """
        import os, pathlib, random, threading, dpm

        deaths = pathlib.Path("deaths")

        def die():
            if deaths.stat().st_size >= 20:  # the timer outlasts the run
                return
            os.truncate(deaths, deaths.stat().st_size + 1)  # dpm would cut an appended file back
            os.kill(os.getpid(), 9)

        def resize_always(world):
            world.array("u", 1000, halo=1)
            if world.rank == 1:
                chance = random.Random(deaths.stat().st_size)
                world.cached("timer", threading.Timer(chance.uniform(0.1, 0.2), die).start)
            for _ in world.steps():
                if world.comm.bcast(deaths.stat().st_size >= 20):
                    return
                world.resize(7 - world.size)

        deaths.touch()
        dpm.run(resize_always, size=3, leavers="park")
    """
    words = [*DPM, "run", "--recover", "--relaunches", 99, "-n", 4, launcher.write(script)]
    launcher.run(words, n=None, env={"DPM_GRACE": "1000"})
    assert len((launcher.folder / "deaths").read_text()) >= 20


def test_a_resize_waits_through_a_relaunch_for_the_run_that_it_was_meant_for(launcher):
    script = """
        import os, time, dpm
        from support import wait_for

        def first(world):
            for _ in world.steps(20):
                time.sleep(0.01)

        def second(world):
            for step in world.steps():
                if world.comm.bcast(os.path.exists("stop")):
                    return world.size
                if step == 3 and os.environ["DPM_LAUNCH"] == "0" and world.rank == 0:
                    os.kill(os.getpid(), 9)

        if os.environ["DPM_LAUNCH"] == "1":
            open("relaunched", "w").close()
            wait_for(lambda: os.path.exists("asked"))
        dpm.run(first, checkpoint="first", checkpoint_every=10)
        if size := dpm.run(second, checkpoint="second", checkpoint_every=10_000):
            print(size)
    """
    job = launcher.start([*DPM, "run", "--recover", "-n", 2, launcher.write(script)])
    wait_for((launcher.folder / "relaunched").exists)
    assert "launching again" in launcher.dpm("status", "script")
    resize = launcher.start([*DPM, "resize", "script", 1])
    assert "waiting for" in resize.stderr.readline()
    (launcher.folder / "asked").touch()
    assert "2 -> 1 members" in resize.stdout.read() and resize.wait() == 0
    (launcher.folder / "stop").touch()
    assert without_banner(launcher.finish(job).stdout) == "1\n"
