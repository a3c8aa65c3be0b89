"""Several runs in one launch, of which none may stop or go back without those that it talks to."""

import pytest
from support import DPM

SCRIPT = """
import os, time, types, dpm
from mpi4py import MPI

def model(world):
    for step in world.steps():
        if step == 1:
            print("running", flush=True)
        time.sleep(0.01)
        if step > 1 and os.path.exists("stop"):
            return

who = "ab"[MPI.COMM_WORLD.rank]
groups = dpm.handshake([who, "link"])
for options in OPTIONS:
    try:
        dpm.run(model, comm=groups[who], **options)
    except dpm.UsageError as error:
        print(error, flush=True)
"""


def start(launcher, options, *flags):
    script = launcher.write(SCRIPT.replace("OPTIONS", options))
    return launcher.start([*DPM, "run", "-n", 2, *flags, script])


def test_coupled_runs_cannot_save_but_independent_ones_can(launcher):
    launcher.write("", "stop")
    contexts = (
        "groups['link'], groups, [types.SimpleNamespace(send=groups['link'].send)], "
        "groups[who].Create_intercomm(0, groups['link'], who == 'a'), "
        "(groups[who], MPI.COMM_SELF, MPI.COMM_NULL)"
    )
    job = start(launcher, f"[dict(context=it, checkpoint=who) for it in ({contexts})]")
    printed = launcher.finish(job).stdout
    assert (printed.count("cannot have checkpoint="), printed.count("running")) == (8, 2)


def test_nor_can_they_recover(launcher):
    launcher.write("", "stop")
    printed = launcher.finish(start(launcher, "dict(context=groups), {}", "--recover")).stdout
    assert (printed.count("cannot have --recover"), printed.count("running")) == (2, 2)


@pytest.mark.parametrize(
    ("options", "name", "words"),
    [
        ("[dict(context=groups, name=who)]", "a", "those would be left waiting"),
        ("[{}]", "script", "the rest would go on"),
    ],
)
def test_one_part_is_not_stopped_for_the_whole(launcher, options, name, words):
    job = start(launcher, options)
    assert [job.stdout.readline() for _ in "ab"] == ["running\n"] * 2
    assert words in launcher.dpm("stop", name, status=1)
    launcher.write("", "stop")
    launcher.finish(job)


def test_an_independent_run_is_stopped_by_its_own_name(launcher):
    job = start(launcher, "[dict(name=who)]")
    assert [job.stdout.readline() for _ in "ab"] == ["running\n"] * 2
    assert "b: stopped" in launcher.dpm("stop", "b")
    launcher.write("", "stop")
    assert "as asked" in job.communicate(timeout=100)[1]
