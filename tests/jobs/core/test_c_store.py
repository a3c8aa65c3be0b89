"""The core's store and link by themselves: a C job keeps its data through every kind of change."""

import copy
import random

import manifests
import numpy as np
from dpm import _core
from dpm._link import frames, messages
from dpm._supervisor import monitor
from support import IS_MPICH, ROOT, needs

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


SANITIZED = {"ASAN_OPTIONS": "detect_leaks=0", "PMIX_MCA_gds": "hash"}


def answer(steps, size):
    ring = np.roll(np.arange(LENGTH), steps) + sum(range(steps))
    return f"{steps}: {ring @ np.arange(LENGTH)} {45 + 20 * steps} on {size}\n"


def test_it_is_resized_and_saved_and_python_resumes_it_in_turn(run_c, launcher):
    events = "1:resize:3", "2:resize:1", "4:resize:3", "5:resize:2", "5:save:0"
    assert run_c(PROGRAM, 7, 2, "saved", *events, n=3).stdout == answer(7, 2) + "passed\n"
    assert [path.name for path in (launcher.folder / "saved").iterdir()] == ["dpm-000001"]
    assert launcher.python(SAME_IN_PYTHON).stdout == "5\n"
    assert run_c(PROGRAM, 12, 3, "saved", n=3).stdout == f"from 8\n{answer(12, 3)}passed\n"


def test_a_warning_to_one_member_has_all_save_and_stop(run_c):
    stopped = run_c(PROGRAM, -1, 2, "saved", "3:warn:1", n=2).stdout
    step = int(stopped.partition(":")[0])
    assert step >= 3 and stopped == answer(step, 2) + "passed\n"
    resumed = run_c(PROGRAM, step + 1, 1, "saved", n=1).stdout
    assert resumed == f"from {step}\n{answer(step + 1, 1)}passed\n"


@needs(not IS_MPICH, "an MPI_Init that the sanitizer accepts")
def test_it_ends_once_a_failure_has_had_its_grace(launcher, compile_c):
    words, env = [compile_c(PROGRAM), -1, 2, "saved", "3:fail:1"], SANITIZED | {"DPM_GRACE": "0.3"}
    said = launcher.run(words, n=2, status=None, env=env).stderr
    assert "came back to dpm within 0.3 s (DPM_GRACE) of this: rank 1 failed: as asked" in said


@needs(_core.has_fault_tolerance(), "fault tolerance")
def test_it_is_repaired_in_place(launcher, compile_c):
    words = [*monitor.FAULT_TOLERANCE, compile_c(PROGRAM), 12, 3, "saved", "6:kill:1"]
    env = SANITIZED | monitor.SETTINGS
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


def test_the_reader_of_frames_takes_what_is_whole_and_refuses_the_rest(run_c, launcher):
    def framed(body):
        return len(body).to_bytes(4, "big") + body

    request = frames.encode(_core.REQUESTS, messages.ResizeRequest(2, hosts="a:2"))
    signal, ended = framed(frames.encode(_core.SIGNALS, frames.Done()) + b"\0data"), "has ended"
    cases = [
        (signal * 3, 3, ended),
        (framed(request) * 3, 1, ended),  # each replaces the last
        (b"\xff" * 4 + len(request).to_bytes(8, "big") + request, 1, ended),
        (signal + signal[:-1], 1, ended),
        (signal + b"\xff" * 12 + signal, 1, "more than 16 GiB"),
        (framed(b"1234567") + signal, 0, "too short"),
        (framed(bytes(8) + b"t" * 33 + b"\0{}\0"), 0, "no topic of at most 32 bytes"),
        (framed(bytes(8) + b"t\0{}"), 0, "no JSON"),
    ]
    chance, sound = random.Random(1), signal + framed(request)
    for _ in range(500):
        at = chance.randrange(2, len(sound))
        cases.append((sound[:at] + chance.randbytes(1) + sound[at + 1 :], None, ""))
    for number, (sent, _, _) in enumerate(cases):
        (launcher.folder / str(number)).write_bytes(sent)
    lines = run_c("tests/c/fuzz_frames.c", *range(len(cases)), n=None).stdout.splitlines()
    for line, (_, count, words) in zip(lines, cases, strict=True):
        assert int(line[0]) in ([0, 1, 2] if count is None else [count]) and words in line
