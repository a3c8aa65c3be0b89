"""The examples in C, C++ and Fortran give the bytes of their plain forms through every change."""

import json
import os
import re
import signal

import psutil
import pytest
from dpm import _core
from support import DPM, ROOT, wait_for

# Each with its arguments, for about a second's steps.
EXAMPLES = {
    "stencil_3d.c": (40, 6000),
    "particles.cpp": (500, 1500),
    "shallow_water.f90": (96, 4000),
}
each_example = pytest.mark.parametrize("name", EXAMPLES)
_answers = {}


def take_output(launcher, name):
    (path,) = launcher.folder.glob(f"{name.partition('.')[0]}.*")
    content = path.read_bytes()
    path.unlink()
    return content


@pytest.fixture
def answer(launcher, build, name):
    if name not in _answers:
        plain = build(f"tests/plain_examples/{name}", name=f"plain-{name}")
        launcher.run([plain, *EXAMPLES[name]], n=2, env={"OMPI_MCA_pml": "ob1"})
        _answers[name] = take_output(launcher, name)
    assert len(_answers[name]) > 10_000
    return _answers[name]


@pytest.fixture
def command(build, name):
    return lambda flags: [*DPM, "run", *flags.split(), build(f"examples/{name}"), *EXAMPLES[name]]


@each_example
def test_through_resizes_and_a_resume(launcher, name, answer, command):
    steps = EXAMPLES[name][1]
    flags = f"--checkpoint saved --checkpoint-every {steps - 99}"
    done = launcher.run(command(f"-n 2 {flags} --schedule 10:4,21:1,40:2"), n=None)
    assert (take_output(launcher, name), done.stderr) == (answer, "")
    status = json.loads(launcher.dpm("status", name.partition(".")[0], "--json"))
    changes = [(it["step"], it["old_size"], it["new_size"]) for it in status["history"]]
    assert changes == [(10, 2, 4), (21, 4, 1), (40, 1, 2)] and status["step"] == steps
    done = launcher.run(command(f"-n 3 {flags}"), n=None)
    assert re.fullmatch(rf"dpm: resuming from \S+, at step {steps - 99}\n", done.stderr)
    assert take_output(launcher, name) == answer


@pytest.mark.parametrize(
    "name",
    [pytest.param(it, marks=() if it.endswith(".f90") else pytest.mark.slow) for it in EXAMPLES],
)
def test_through_a_kill(launcher, name, answer, command):
    job = launcher.start(
        command("-n 3 --name it --recover --checkpoint saved --checkpoint-every 300")
    )
    wait_for(lambda: list(launcher.folder.glob("saved/dpm-??????")))
    first = int(next(it for it in launcher.processes() if is_launch_rank(it, 1)))
    os.kill(first, signal.SIGKILL)
    said = launcher.finish(job).stderr
    assert ("recovered in place" if _core.has_fault_tolerance() else "launching again") in said
    assert take_output(launcher, name) == answer


def is_launch_rank(pid, rank):
    process = psutil.Process(pid)
    own = process.environ().get("PMIX_RANK") or process.environ().get("PMI_RANK")
    return own == str(rank) and "built" in process.exe()


@each_example
def test_it_has_at_most_fifteen_lines_more_than_its_plain_form(name):
    ported, plain = (ROOT / folder / name for folder in ("examples", "tests/plain_examples"))
    assert 0 < ported.read_text().count("\n") - plain.read_text().count("\n") <= 15
