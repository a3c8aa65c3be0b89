"""A library that owns its state and its loop, through every kind of change of a whole job."""

import signal
import sys

import dpm
import pytest
from black_box import answer, solve
from dpm import _core
from support import DPM, wait_for, without_banner

ENDLESS = """
    import pathlib, sys, time, dpm
    from black_box import solve

    def each_step(world, number):
        pathlib.Path(f"on-{world.size}").touch()
        time.sleep(0.002)

    if result := dpm.run(solve, None, each_step, checkpoint=(sys.argv[1:] or [None])[0]):
        print(result[0])
"""


@pytest.fixture(autouse=True)
def temporary(launcher, monkeypatch):
    """The jobs' temporary directory, in which no folder of theirs may be left."""
    (made := launcher.folder / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(made))
    yield
    assert not list(launcher.folder.rglob(".dpm-files-*"))


def test_requests_from_the_shell_end_a_step_that_would_last_for_ever(launcher):
    job = launcher.start([*DPM, "run", "-n", 2, "--name", "box", launcher.write(ENDLESS)])
    wait_for((launcher.folder / "on-2").exists)
    assert "2 -> 3 members" in launcher.dpm("resize", "box", 3)
    assert "3 -> 1 members" in launcher.dpm("resize", "box", 1)
    assert "main" in launcher.dpm("status", "box")
    (launcher.folder / "end").touch()
    assert launcher.finish(job).stdout == "True\n"


def test_a_schedulers_warning_saves_the_files_and_the_job_resumes_at_another_size(launcher):
    words = [sys.executable, launcher.write(ENDLESS), "saved"]
    job = launcher.start(words, n=2)
    wait_for((launcher.folder / "on-2").exists)
    job.send_signal(signal.SIGUSR1)
    assert "and stopped, as asked" in launcher.finish(job, status=75).stderr
    (launcher.folder / "end").touch()
    done = launcher.run(words, n=1)
    assert done.stdout == "True\n" and "resuming from" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("place", ["a step", "a save"])
def test_it_recovers_from_a_death(launcher, place):
    script = launcher.write(f"""
        import os, dpm, black_box

        def die(box):
            if box.time >= 20 and dpm.current_world().id == 1 and not os.access("died", os.F_OK):
                os.mkdir("died")
                os.kill(os.getpid(), 9)

        def main(world):
            box = black_box.BlackBox(world.comm)

            def save(folder):
                box.save(folder)
                die(box)

            world.keep_files("box", save if {place == "a save"} else box.save, box.load)
            world.keep("count", count := black_box.Count())
            for _ in world.steps():
                while box.time < 40:
                    box.advance()
                    count.calls += 1
                    if {place == "a step"}:
                        die(box)
                    if world.due():
                        break
                if box.time == 40:
                    return box.total(), count.calls

        options = dict(size=2, schedule={{10: 3}}, checkpoint="saved", checkpoint_every=12)
        if result := dpm.run(main, **options):
            print(*result)
    """)
    done = launcher.run([*DPM, "run", "--recover", "-n", 3, script], n=None)
    assert without_banner(done.stdout) == f"{answer(40)} 40\n"
    assert (
        "recovered in place" if _core.has_fault_tolerance() else "launching again"
    ) in done.stderr


@pytest.mark.slow
def test_it_is_handed_over_to_other_hosts(network):
    script = network.launcher.write("""
        import dpm
        from black_box import solve

        def steer(world, number):
            if number == 10:
                world.grow(1, "host1")
            if number == 30 and world.rank == 0:
                print(*(member.host for member in world.members))

        if result := dpm.run(solve, 30, steer):
            print(*result)
    """)
    done = network.run(*DPM, "run", "-n", 2, script)
    assert done.stdout == "host0 host0 host1\nTrue 30\n" and "handed over" in done.stderr


@pytest.mark.slow
def test_files_of_300_mb_move_and_are_saved(launcher):
    script = """
        import dpm, numpy as np
        from black_box import BlackBox

        def piece(number):
            return np.arange(12_500_000) * (number + 1)

        def main(world):
            box = BlackBox(world.comm)

            def save(folder):
                box.save(folder)
                for number in range(world.rank, 3, world.size):
                    np.save(folder / f"{number}.npy", piece(number) + box.time)

            def load(folder):
                box.load(folder)
                for number in range(3):
                    assert (np.load(folder / f"{number}.npy") == piece(number) + box.time).all()

            world.keep_files("box", save, load)
            for _ in world.steps(7):
                box.advance()
            return box.total()

        options = dict(checkpoint="saved", checkpoint_every=6, result="all")
        first = dpm.run(main, size=1, schedule={4: 2}, **options)
        if (second := dpm.run(main, size=1, **options)) == first:
            print(second)
    """
    done = launcher.python(script)
    assert done.stdout == f"{answer(7)}\n" * 2 and "at step 6" in done.stderr


SET_UP = """
    from black_box import BlackBox, Count
    box, count = BlackBox(world.comm), Count()
    world.keep_files("cell's box", box.save, box.load)
    world.keep("cell's count", count)
    count.calls = 0
"""
LOOP = """
    world.keep("own", own := Count())
    {before}
    for step in world.steps(4):
        own.calls += 1
        {step}
        if step == 1:
            world.resize(3 - world.size)
"""


def test_a_cluster_keeps_it_in_jobs_and_in_cells(here):
    with dpm.Cluster(2) as cluster:
        cluster.execute(SET_UP, setup=True)
        cluster.execute("box.advance(); count.calls += 1")
        saving = {"checkpoint": here.folder / "saved", "checkpoint_every": 8}
        assert cluster.run(solve, 12, schedule={5: 1}, **saving) == (True, 12)
        cluster.execute("box.advance(); count.calls += 1")
        assert cluster.run(solve, 12, **saving) == (True, 12)
        cluster.execute(LOOP.format(before="", step=""))
        cluster.execute("found = box.total(), count.calls, own.calls")
        assert cluster["found"] == [(answer(2), 2, 4)] * 2

        with pytest.raises(dpm.UsageError, match="Give the job's another name"):
            cluster.run(lambda world: world.keep("cell's count", save=list, load=list))
        with pytest.raises(dpm.UsageError, match=r"the steps change `own\.more`"):
            cluster.execute(LOOP.format(before="own.more = 0", step="own.more += step"))
        with pytest.raises(dpm.UsageError, match=r"keep\('own'\) would not restore its state"):
            cluster.execute(LOOP.format(before="own.calls = 0", step=""))
