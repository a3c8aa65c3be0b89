"""What each example that has a plain form in plain_examples/ must pass."""

import ast
import itertools
import pickle
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from dpm import _core
from support import DPM, ROOT, without_banner

EXAMPLES, PLAIN_FORMS = ROOT / "examples", ROOT / "tests/plain_examples"
DRIVER = ROOT / "tests/example_runs/driver.py"
SAVING = {"checkpoint": "saved", "checkpoint_every": 7}


class Run(NamedTuple):
    result: Any
    sizes: list[int]  # the world's size at each step that the owner took
    stdout: str
    stderr: str


@dataclass(frozen=True)
class Example:
    name: str
    line: str  # the start of a statement that each step of the innermost loop runs once
    steps: int  # of that loop, in all
    midway: Any  # a key for a schedule
    steps_to_midway: int
    arguments: tuple[str, ...] = ()
    numbers: Callable = lambda result, folder: result  # what to compare
    tolerance: float = 0.0  # as a share of the largest number

    @property
    def death(self):
        """The count of the step in which a member is killed."""
        return self.steps_to_midway + 4

    def words(self, folder, plan):
        return [DRIVER, plan, folder / f"{self.name}.py", *self.arguments]

    def drive(self, launcher, folder, plan, n, prefix=(sys.executable,)):
        done = launcher.run([*prefix, *self.words(folder, plan)], n=n)
        result, sizes = pickle.loads((launcher.folder / "report.pickle").read_bytes())
        # Under --recover, Open MPI warns of some of its modules, and a NUL strays from that text.
        stdout = without_banner(done.stdout).replace("\0", "")
        return Run(result, sizes, stdout, done.stderr)

    def run(self, launcher, n=None, prefix=(sys.executable,), **plan):
        return self.drive(launcher, EXAMPLES, {"line": self.line} | plan, n, prefix)

    def check_answer(self, launcher, run):
        """Compare it with that of the plain form on two ranks, which is run only once."""
        numbers = self.numbers(run.result, launcher.folder)
        if self not in _answers:
            plain = self.drive(launcher, PLAIN_FORMS, {}, n=2)
            _answers[self] = self.numbers(plain.result, launcher.folder), plain.stdout
        expected, printed = _answers[self]
        assert np.shape(numbers) == np.shape(expected)
        assert abs(numbers - expected).max() <= self.tolerance * abs(expected).max()
        assert run.stdout == printed


_answers = {}


def count_lines(path):
    """Count those that are not blank, a comment or a docstring."""
    source = path.read_text()
    lines = dict(enumerate(source.splitlines(), 1))
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            lines |= dict.fromkeys(range(node.lineno, node.end_lineno + 1), "")
    return sum(line.strip()[:1] not in ("", "#") for line in lines.values())


def check_resizes(launcher, example):
    """Each example's own schedule spawns two members, and then lets one of them go."""
    run = example.run(launcher, n=2)
    assert [size for size, _ in itertools.groupby(run.sizes)] == [2, 4, 3]
    assert (len(run.sizes), run.stderr) == (example.steps, "")
    example.check_answer(launcher, run)


def check_resuming(launcher, example):
    """Without --recover a death ends the job, some steps after a checkpoint."""
    options = SAVING | {"schedule": None}
    plan = {"line": example.line, "options": options, "dies_at": example.death}
    launcher.run([sys.executable, *example.words(EXAMPLES, plan)], n=2, status=None)
    assert (launcher.folder / "died").exists()
    run = example.run(launcher, n=3, options=options)
    assert re.fullmatch(r"dpm: resuming from \S+, at step .+\n", run.stderr)
    assert set(run.sizes) == {3} and example.steps - example.death < len(run.sizes) < example.steps
    example.check_answer(launcher, run)


def run_with_a_death(launcher, example):
    """A resize brings a snapshot with it, so the job goes back to midway and not to its start."""
    options = SAVING | {"size": 2, "schedule": {example.midway: 3}}
    prefix = [*DPM, "run", "--recover", "-n", 3]
    return example.run(launcher, prefix=prefix, options=options, dies_at=example.death)


def check_recovery(launcher, example):
    run = run_with_a_death(launcher, example)
    if _core.has_fault_tolerance():
        assert "recovered in place" in run.stderr and "launching again" not in run.stderr
        assert len(run.sizes) <= example.steps + 5
    else:
        assert "launching again" in run.stderr and "resuming from" in run.stderr
        assert len(run.sizes) < example.steps
    assert "Warning" not in run.stderr and "Traceback" not in run.stderr
    assert run.sizes[-1] == 3
    example.check_answer(launcher, run)


CHECKS = [check_resizes, check_resuming, check_recovery]
