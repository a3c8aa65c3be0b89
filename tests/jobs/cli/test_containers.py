"""A container has the host's name and the user's home, but its own pids."""

import subprocess

import pytest
from network import PLATE, can_make_hosts
from support import DPM

CONTAINER = ["unshare", "--pid", "--mount-proc", "--fork", "--kill-child"]


@pytest.mark.skipif(not can_make_hosts(), reason="it needs the right to make namespaces")
def test_a_job_is_neither_lost_nor_cut_off_by_commands_from_there(launcher):
    def inside(*words):
        options = {"env": launcher.environment(), "cwd": launcher.folder, "timeout": 60}
        return subprocess.check_output([*CONTAINER, *DPM, *words], text=True, **options)

    job = launcher.start([*DPM, "run", PLATE, ""])
    job.stdout.readline()
    assert "plate" in inside("ps")
    assert "1 -> 2 members" in inside("resize", "plate", "2")
    assert "2 -> 1 members" in launcher.dpm("resize", "plate", 1)
    job.kill()
    launcher.finish(job, status=-9)
    assert "plate" not in inside("ps")
