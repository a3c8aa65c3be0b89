"""Slurm's slower cases. Its shortest time limit is a minute, and its commands are patient."""

import os
import signal
import time
from pathlib import Path

from slurm_site import (
    FOR_SRUN,
    ONE_SLOT_EACH,
    PLATE,
    await_nothing_left,
    await_world,
    field,
    held,
    needs_srun,
    on_site,
    output,
    processes_running,
    say,
    shrink_for_a_waiting_job,
    start,
    submit,
    worlds,
)
from support import wait_for


@on_site("--login")
def test_a_job_leaves_its_nodes_before_their_time_limit():
    """One of two moves to the spare node, and the other to the node that this frees."""
    flags = "--slurm", "--sbatch-args", f"{ONE_SLOT_EACH} --time=1"
    run = start("dpm", "run", "-n", 2, *flags, PLATE, "")
    hosts, first = await_world(2), held("RUNNING")
    [spare] = {"host0", "host1", "host2"} - set(hosts)
    wait_for(lambda: spare in worlds()[-1], within=45)
    wait_for(lambda: all(field(job, "T") == "CANCELLED" for job in first))  # and not TIMEOUT
    await_world(2)
    Path("stop").touch()
    assert run.wait(30) == 0 and output().endswith("right\n")
    await_nothing_left()


@on_site("--login")
def test_a_job_outlasts_a_controller_that_is_silent():
    flags = "--slurm", "--sbatch-args", ONE_SLOT_EACH, "--listen", "login"
    run = start("dpm", "run", *flags, PLATE, "")
    await_world(1)
    time.sleep(8)  # for the questions to become rare, so that sbatch is the first to meet it
    [controller] = [it for it in processes_running("slurmctld") if it.name() == "slurmctld"]
    controller.send_signal(signal.SIGSTOP)
    resize = start("dpm", "resize", "plate", 2, output="resize.txt")
    wait_for(lambda: "it does not answer" in say("dpm", "status", "plate"), within=60)
    controller.send_signal(signal.SIGCONT)
    assert resize.wait(60) == 0 and len(worlds()) == 2
    wait_for(lambda: len(held("PENDING,RUNNING")) == 2)
    Path("stop").touch()
    assert run.wait(30) == 0 and output().endswith("right\n")
    await_nothing_left()


@on_site("--login")
def test_a_job_that_has_to_leave_a_node_grows_again_once_it_can():
    blocker = submit("--exclusive", "--nodelist=host2")
    wait_for(lambda: field(blocker, "T") == "RUNNING")
    flags = "--slurm", "--sbatch-args", "--ntasks=1 --time=10"  # so that two jobs fit on a node
    run = start("dpm", "run", "-n", 2, *flags, PLATE, "")
    assert sorted(await_world(2)) == ["host0", "host1"]
    ending = max(held("RUNNING"), key=int)
    say("scontrol", "update", f"JobId={ending}", "TimeLimit=1")
    wait_for(lambda: len(worlds()[-1]) == 1, within=60)
    assert sorted(await_world(2)) == ["host0", "host1"]
    assert field(ending, "T") == "CANCELLED"
    Path("stop").touch()
    assert run.wait(30) == 0 and output().endswith("right\n")
    await_nothing_left()


@on_site("--three")
def test_a_batch_job_gives_back_its_own_nodes_and_saves_when_cancelled():
    command = f"exec dpm run --slurm {PLATE} 'checkpoint=\"saved\"'"
    job = submit("--nodes=3", "--exclusive", "--ntasks=3", command=command, output="out.txt")
    await_world(3)
    shrink_for_a_waiting_job(2)
    assert field(job, "N") == "host[0-1]"
    say("dpm", "resize", "plate", 1)  # which this Slurm may refuse, as a second shrink
    await_world(1)
    say("dpm", "resize", "plate", 2)
    assert await_world(2) == ["host0", "host1"]
    say("scancel", job)
    wait_for(lambda: field(job, "T") == "CANCELLED")
    await_nothing_left()
    assert "and stopped, as asked" in output()


@needs_srun
@on_site("--login")
def test_no_task_of_srun_outlives_dpm_run():
    job = submit("--nodes=2", "--ntasks=2")
    wait_for(lambda: field(job, "T") == "RUNNING")
    os.environ |= FOR_SRUN | {"SLURM_JOB_ID": job}
    for number, status in (signal.SIGINT, 130), (signal.SIGHUP, 129), (signal.SIGKILL, -9):
        run = start("dpm", "run", "--launcher", "srun", "--hosts", "host0,host1", PLATE, "")
        await_world(2)
        run.send_signal(number)
        assert run.wait(8) == status
        await_nothing_left()
