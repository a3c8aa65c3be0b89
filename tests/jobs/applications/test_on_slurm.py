"""A program with restart files in a Slurm allocation. tests/applications has --slurm."""

import signal
from pathlib import Path

import pytest
from slurm_site import FOR_SRUN, field, needs_srun, on_site, output, say, submit
from support import MPICC, ROOT, wait_for


@pytest.mark.slow
@needs_srun
@on_site("--three")
def test_srun_launches_it_and_it_saves_when_cancelled():
    say("env", "OMPI_CC=cc", MPICC, ROOT / "tests/c/restartable.c", "-o", "app")
    flags = "--launcher srun --restart-file state --stop-signal TERM --resume-args resume=1"
    settings = " ".join(f"{name}={value}" for name, value in FOR_SRUN.items())
    command = f"exec env {settings} dpm run -n 1 {flags} ./app signal={signal.SIGTERM:d}"
    job = submit("--nodes=2", "--ntasks-per-node=1", command=command, output="out.txt")
    wait_for(lambda: "step 9 " in output("log"))
    assert "1 -> 2 members" in say("timeout", 30, "dpm", "resize", "app", 2)
    wait_for(lambda: output("log").count(" on 2\n") > 9)
    say("scancel", job)
    wait_for(lambda: field(job, "T") == "CANCELLED")
    assert "dpm: stopped" in output()
    assert Path("state").read_text().split()[0] == output("frames").split()[-1]
