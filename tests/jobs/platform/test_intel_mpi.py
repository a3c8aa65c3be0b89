"""Intel MPI spawns only if it has started with I_MPI_SPAWN=on."""

import sys

import pytest
from support import DPM, IS_INTEL_MPI, needs

pytestmark = needs(IS_INTEL_MPI, "Intel MPI's settings")

GROWS = """
import os, dpm

def grow(world):
    list(world.steps(2))
    return world.comm.allreduce(1)

try:
    said = dpm.run(grow, size=3)
except dpm.SpawnError as error:
    said = error
if os.environ.get("PMI_RANK", "0") == "0":
    print(said)
"""
MPI4PY_FIRST = "from mpi4py import MPI\n"


@pytest.mark.parametrize("n", [None, 1, 2])
def test_spawning_needs_no_setting(launcher, n):
    assert launcher.python(GROWS, n=n).stdout == "3\n"


@pytest.mark.parametrize("start", ["", MPI4PY_FIRST])
def test_dpm_run_spawns_in_either_order_of_imports(launcher, start):
    words = [*DPM, "run", "-n", "2", launcher.write(start + GROWS)]
    assert launcher.run(words, n=None, env=launcher.library_path()).stdout == "3\n"


@pytest.mark.parametrize(
    "setting", ["I_MPI_SPAWN=off", "I_MPI_FABRICS=shm", "DPM_MPI_DEFAULTS=off"]
)
@pytest.mark.parametrize("n", [None, 2])
def test_a_setting_that_forbids_spawning_is_kept_and_named(launcher, setting, n):
    assert setting in launcher.python(GROWS, n=n, env=dict([setting.split("=")])).stdout


def test_after_an_earlier_start_of_mpi_only_the_users_setting_helps(launcher):
    script, env = MPI4PY_FIRST + GROWS, launcher.library_path()
    assert "without I_MPI_SPAWN=on" in launcher.python(script, env=env).stdout
    assert launcher.python(script, env=env | {"I_MPI_SPAWN": "1"}).stdout == "3\n"


def test_a_launch_starts_although_another_of_its_programs_lacks_dpm(launcher):
    adds = MPI4PY_FIRST + "assert MPI.COMM_WORLD.allreduce(1) == 2"
    other = [":", "-n", "1", sys.executable, "-c", adds]
    launcher.python(f"import dpm\n{adds}", *other, n=1, env=launcher.library_path())


def test_spawned_processes_are_gone_when_the_run_returns(launcher):
    script = """
    import os, dpm
    from support import is_alive

    def grow(world):
        return world.comm.allgather(os.getpid())

    print([is_alive(pid) for pid in dpm.run(grow, size=3)])
    """
    assert launcher.python(script, n=1).stdout == "[True, False, False]\n"
