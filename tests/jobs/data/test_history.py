"""The history stays whole everywhere, though only what is new in it travels."""

import json
from statistics import median

import dpm
import pytest
from support import DPM, needs, without_banner

HAS_FAULT_TOLERANCE = dpm._core.has_fault_tolerance()


def test_a_late_resize_copies_no_more_than_an_early_one(launcher):
    """Members come and go in turn, and so does the owner, to which a member then reports."""
    source = """
        import json, tracemalloc, dpm
        from dpm._cli.asking import _find_status

        def fn(world):
            for step in world.steps(1500):
                if world.id == 2 and step % 2 == 0:  # the most memory in a shrink and a grow
                    world.context.append(tracemalloc.get_traced_memory()[1])
                    tracemalloc.stop()
                    if step < 100 or step > 1400:
                        tracemalloc.start()
                ids = [member.id for member in world.members]
                if world.size < 3:
                    world.resize(3)
                elif step < 1498:
                    leavers = [step // 2 % 2] if step % 300 else [0, 1]
                    world.remove(map(ids.index, leavers))
            histories = world.comm.allgather(list(world.history))
            if world.id == 0:
                shown = _find_status("long")["history"]
                assert histories == [[tuple(change.values()) for change in shown]] * 3
                assert [change.step for change in histories[0]] == list(range(1, 1499))
                assert len(world.history._spells) == 1499
            return world.comm.allreduce(world.context)

        if peaks := dpm.run(fn, leavers="park", name="long", context=[]):
            print(json.dumps(peaks))
    """
    peaks = json.loads(launcher.python(source, n=3).stdout)
    assert median(peaks[-40:]) < 1.5 * median(peaks[10:50])


@needs(HAS_FAULT_TOLERANCE, "fault tolerance")
def test_a_recovery_keeps_the_history_and_the_byte_order(launcher):
    source = """
        import os, dpm, numpy as np

        TIMES = np.arange(6).astype(">M8[s]")

        def fn(world):
            u = world.array("u", 6, TIMES.dtype, init=lambda start, stop: TIMES[start:stop])
            rows = world.rows("rows", lambda: TIMES[: 6 * (world.rank == 0)])
            for step in world.steps(40):
                if step < 6:
                    world.resize(2 + step % 2 if step < 5 else 2)
                if step == 20 and world.id == 1:
                    os.kill(os.getpid(), 9)
                if step == 30:
                    world.resize(1)
                histories = world.comm.allgather(list(world.history))
                assert histories == histories[:1] * world.size
            sizes = [change.new_size for change in world.history]
            return sizes, u.gather().tobytes() == rows.local.tobytes() == TIMES.tobytes()

        if result := dpm.run(fn, leavers="park"):
            print(*result)
    """
    done = launcher.run([*DPM, "run", "-n", 3, "--recover", launcher.write(source)], n=None)
    assert done.stdout == "[2, 3, 2, 3, 2, 2, 1] True\n" and "recovered in place" in done.stderr


PAUSES = """
    import time, dpm

    def fn(world):
        time.sleep(0.25 * (world.id > 0))
        world.array("u", 8).local.sum()  # so that each change is rehearsed
        world.before_save(lambda: time.sleep(0.25))  # in a change, and again in a snapshot
        s = world.state(times=[])
        for step in world.steps(6):
            s.times.append(world.comm.allreduce(world.clock.now(), max))
        return [(s.times[it.step - 1], it.time, it.pause, s.times[it.step]) for it in world.history]

    for before, stopped, pause, after in dpm.run(fn, size=1, schedule={2: 2, 4: 3}) or ():
        print(stopped - before, pause, after - stopped - pause)
"""


@pytest.mark.parametrize("flags", [[], pytest.param(["--recover"], marks=pytest.mark.slow)])
def test_a_pause_lasts_from_one_step_to_the_next(launcher, flags):
    """Each part that could be left out sleeps, so it would show before or after the pause."""
    done = launcher.run([*DPM, "run", "-n", 2, *flags, launcher.write(PAUSES)], n=None)
    rows = [[*map(float, line.split())] for line in without_banner(done.stdout).splitlines()]
    assert len(rows) == 2
    for before, pause, after in rows:
        assert pause > 0.5 and -0.01 < before < 0.25 and -0.01 < after < 0.25
