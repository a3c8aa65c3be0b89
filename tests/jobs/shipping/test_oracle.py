"""Random programs give what serial calls on deep copies give. SEED chooses other programs."""

import os

import pytest
from support import ROOT

PROGRAMS = 8
FIRST = 100 * int(os.environ.get("SEED", 0))


@pytest.mark.parametrize("first", [FIRST, FIRST + PROGRAMS])
def test_tasks_give_what_calls_on_deep_copies_give(launcher, first):
    def run(way):
        words = ROOT / "tests/random_programs.py", way, *range(first, first + PROGRAMS)
        return launcher.python(*words, n=None, env={"OMP_NUM_THREADS": "1"}).stdout.splitlines()

    right = run("oracle")
    assert len(right) == 25 * PROGRAMS
    for got, expected in zip(run("executor"), right, strict=True):
        assert got == expected
