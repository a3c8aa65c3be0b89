"""The core's store by itself: a C job keeps its data through every kind of change."""

import copy
import random

import manifests
import numpy as np
from dpm import _core
from dpm._supervisor import monitor
from support import ROOT, needs

PROGRAM, LENGTH = "tests/c/test_store_job.c", 50_000
SAME_IN_PYTHON = """
    import sys, dpm
    import numpy as np

    def turn(world, steps):
        ring = world.array("ring", 50_000, np.int64, halo=1, periodic=True, init=np.arange)
        beads = world.rows("beads", lambda: np.arange(10 * (world.rank == 0)))
        s = world.state(step=0)
        for step in world.steps(steps):
            assert type(s.step) is int and s.step == step
            ring.update_halo()
            ring.local = ring.padded[:-2] + step
            beads.local += 2
            s.step += 1
        return world.history[0].step

    if first := dpm.run(turn, 9, checkpoint="saved", checkpoint_every=8, resume="changed"):
        print(first)
"""


def answer(steps, size):
    ring = np.roll(np.arange(LENGTH), steps) + sum(range(steps))
    return f"{ring @ np.arange(LENGTH)} {45 + 20 * steps} on {size}\n"


def test_it_is_resized_handed_over_and_saved_and_python_resumes_it_in_turn(run_c, launcher):
    events = "1:resize:3", "2:move:1", "3:resize:2", "4:lend:3", "5:resize:2", "5:save:0"
    assert run_c(PROGRAM, 7, 2, "saved", *events, n=3).stdout == answer(7, 2) + "passed\n"
    assert [path.name for path in (launcher.folder / "saved").iterdir()] == ["dpm-000001"]
    assert launcher.python(SAME_IN_PYTHON).stdout == "5\n"
    assert run_c(PROGRAM, 12, 3, "saved", n=3).stdout == f"from 8\n{answer(12, 3)}passed\n"


@needs(_core.has_fault_tolerance(), "fault tolerance")
def test_it_is_repaired_in_place(launcher, compile_c):
    words = [*monitor.FAULT_TOLERANCE, compile_c(PROGRAM), 12, 3, "saved", "6:kill:1"]
    env = {"ASAN_OPTIONS": "detect_leaks=0", "PMIX_MCA_gds": "hash"} | monitor.SETTINGS
    assert launcher.run(words, n=4, env=env).stdout == answer(12, 3)


def test_views_channels_and_partners(run_c):
    assert run_c("tests/c/test_store.c", n=None).stdout == "passed\n"


def test_the_reader_of_manifests_refuses_what_it_cannot_read_safely(run_c, launcher):
    sound, chance = manifests.read(ROOT / "tests/checkpoint-v3/dpm-000001"), random.Random(1)
    sound = {key: sound[key] for key in ("size", "arrays", "rows", "values", "shares", "files")}
    odd = [None, True, -1, 0, 1, 2, 3, 7, 2**31, 2**62, 2**63, 0.5, "", "../x", [], {}, [1] * 65]
    for number in range(1500):
        spoilt = copy.deepcopy(sound)
        holder, key = spoilt, chance.choice(list(spoilt))
        while isinstance(holder[key], (dict, list)) and holder[key] and chance.random() < 0.93:
            holder = holder[key]
            key = chance.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        holder[key] = chance.choice(odd)
        (launcher.folder / str(number)).write_bytes(manifests.spell(spoilt if number else sound))
    accepted = int(run_c("tests/c/fuzz_manifest.c", *range(1500), n=None).stdout)
    assert 0 < accepted < 400  # some changes do no harm, such as one of a name
