import shlex
import sys

import pytest
from support import ROOT


@pytest.mark.parametrize("n", [2, 5])
def test_steps(run_c, n):
    assert run_c("tests/c/test_steps.c", n=n).stdout == "passed\n"


@pytest.mark.parametrize("n", [2, 11])  # above 8 ranks the dense method is a reduction
def test_protocols(run_c, n):
    assert run_c("tests/c/test_protocols.c", n=n).stdout == "passed\n"


def test_a_c_program_builds_against_the_installed_package(launcher):
    flags = launcher.run(
        [sys.executable, "-m", "dpm", "config", "--cflags", "--libs"], n=None
    ).stdout
    launcher.compile(ROOT / "examples/diffusion.c", *shlex.split(flags))
    assert launcher.run(["./diffusion"], n=1).stdout.startswith("2 members after 2 changes")
