import re

import pytest
from support import ROOT


@pytest.mark.parametrize("n", [2, 5])
def test_steps(run_c, n):
    assert run_c("tests/c/test_steps.c", n=n).stdout == "passed\n"


@pytest.mark.parametrize("n", [2, 11])  # above 8 ranks the dense method is a reduction
def test_protocols(run_c, n):
    assert run_c("tests/c/test_protocols.c", n=n).stdout == "passed\n"


@pytest.mark.parametrize("n", [2, 4])
def test_mismatches(run_c, n):
    assert run_c("tests/c/test_mismatches.c", n=n).stdout == "passed\n"


def test_splits(run_c):
    assert run_c("tests/c/test_splits.c", n=None).stdout == "passed\n"


@pytest.mark.parametrize("n", [2, 5])
def test_boxes(run_c, n):
    assert run_c("tests/c/test_boxes.c", n=n).stdout == "passed\n"


def test_a_ring_carries_any_stream(run_c):
    assert run_c("tests/c/test_ring.c", n=None).stdout == "passed\n"


def test_job(run_c):
    assert run_c("tests/c/test_job.c", n=3).stdout == "passed\n"


def test_the_wrapper_shell_kills_its_own_programs_and_no_others(run_c):
    assert run_c("tests/c/test_wrapper_shell.c", n=None).stdout == "passed\n"


def functions_in(*paths):
    code = re.sub(r"/\*.*?\*/", "", "".join(path.read_text() for path in paths), flags=re.DOTALL)
    return set(re.findall(r"\b(dpm_\w+)\(", code))


def test_a_c_test_calls_every_function_of_the_header():
    declared = functions_in(ROOT / "csrc/include/dpm.h")
    assert "dpm_init" in declared
    assert declared - functions_in(*(ROOT / "tests/c").glob("*.[ch]")) == set()
