"""Slurm as real sites set it up."""

import os
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

from slurm_site import (
    ONE_SLOT_EACH,
    PLATE,
    await_nothing_left,
    await_world,
    field,
    held,
    on_site,
    output,
    processes_running,
    say,
    start,
    submit,
)
from support import wait_for

RENAMED = "n[0-2] NodeHostname=host[0-2] NodeAddr=host[0-2] CPUs=4"


def finish(job):
    """It is a batch job's number, or a process."""
    Path("stop").touch()
    if isinstance(job, str):
        wait_for(lambda: field(job, "T") == "COMPLETED")
    else:
        assert job.wait(30) == 0
    assert output().endswith("right\n")
    await_nothing_left()
    Path("stop").unlink()


def put_before(program, script):
    """Have a script of the site's stand in front of one of Slurm's commands."""
    Path("site").mkdir(exist_ok=True)
    path = Path("site", program).absolute()
    path.write_text(f'#!/bin/sh\n{textwrap.dedent(script)}\nexec {shutil.which(program)} "$@"\n')
    path.chmod(0o755)
    os.environ["PATH"] = f"{path.parent}:{os.environ['PATH']}"


@on_site("--login", NODES=RENAMED)
def test_nodes_whose_names_are_not_their_hosts_and_no_need_to_listen():
    job = submit("-N3", "--ntasks-per-node=2", command=f"dpm run -n 3 {PLATE} ''", output="out.txt")
    assert await_world(3) == ["host0", "host0", "host1"]
    say("dpm", "resize", "plate", 6)
    assert await_world(6) == ["host0", "host0", "host1", "host1", "host2", "host2"]
    say("dpm", "resize", "plate", "--drain", "n1")
    assert await_world(4) == ["host0", "host0", "host2", "host2"]
    say("dpm", "resize", "plate", "--release", "host2")
    assert await_world(2) == ["host0", "host0"]
    finish(job)


@on_site("--login", NODES=RENAMED)
def test_an_executor_uses_such_nodes():
    script = "import os, dpm\nwith dpm.Executor(hosts='n1') as pool:\n"
    script += "    print(pool.submit(os.uname).result().nodename)"
    assert "host1" in say("salloc", "-N2", sys.executable, "-c", script).split()


@on_site("--login", NODES=RENAMED)
def test_such_nodes_are_got_and_given_back():
    command = f"dpm run --slurm {PLATE} ''"
    job = submit("-N2", "--ntasks-per-node=1", "--exclusive", command=command, output="out.txt")
    assert await_world(2) == ["host0", "host1"]
    say("dpm", "resize", "plate", 3)
    assert await_world(3) == ["host0", "host1", "host2"]
    say("dpm", "resize", "plate", 1)
    wait_for(lambda: field(job, "N") == "n0" and not held("RUNNING"))
    finish(job)


@on_site("--three", GPUS="4")
def test_ranks_see_the_gpus_that_the_job_has_on_their_node():
    other = submit("--nodelist=host0", "--gres=gpu:1")
    wait_for(lambda: field(other, "T") == "RUNNING")
    Path("gpus.py").write_text(
        textwrap.dedent("""
        import os, dpm

        def main(world):
            names = "CUDA_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES GPU_DEVICE_ORDINAL ZE_AFFINITY_MASK"
            seen = world.comm.gather((os.uname().nodename, *set(map(os.getenv, names.split()))))
            world.rank or print("sees", sorted(set(seen)), len(seen))

        dpm.run(main, size=5)
    """)
    )
    flags = "--nodelist=host[0-1]", "-n4", "--ntasks-per-node=2", "--gpus-per-task=1", "--wait"
    submit(*flags, command="dpm run gpus.py", output="out.txt")
    assert "sees [('host0', '1,2'), ('host1', '0,1')] 5" in output()

    Path("gpus.py").write_text(Path("gpus.py").read_text().replace(", size=5", ""))
    submit(*flags, command="dpm run --slurm gpus.py", output="out.txt")
    assert "sees [('host0', '1,2'), ('host1', '0,1')] 4" in output()


@on_site("--three")
def test_each_launcher_starts_each_rank_on_its_host():
    rank = "os.getenv('PMIX_RANK') or os.getenv('PMI_RANK') or os.getenv('SLURM_PROCID')"
    Path("where.py").write_text(f"import os\nprint(({rank}) + ' ' + os.uname().nodename)")
    for flags in [], ["--launcher", "srun", "--launcher-args=--mpi=none"]:
        for hosts, order in ("host0,host2:2,host1", "0221"), ("host[0-2]", "012"):
            said = say("salloc", "-N3", "-n6", "dpm", "run", *flags, "--hosts", hosts, "where.py")
            found = sorted(line for line in said.splitlines() if line[0].isdigit())
            assert found == [f"{rank} host{n}" for rank, n in enumerate(order)], said


@on_site("--login")
def test_a_login_shell_that_is_tcsh():
    users = Path("/etc/passwd").read_text()
    Path("/run/passwd").write_text(users.replace("/root:/bin/bash", "/root:/bin/tcsh"))
    say("mount", "--bind", "/run/passwd", "/etc/passwd")
    assert "tcsh" in say("getent", "passwd", "root")
    run = start("dpm", "run", "--slurm", "--sbatch-args", ONE_SLOT_EACH, PLATE, "")
    await_world(1)
    daemons = processes_running("ted ") + processes_running("hydra")
    if daemons := [it for it in daemons if it.name() == "prted"]:  # its successor detaches itself
        assert "--leave-session-attached" in daemons[0].cmdline()
    finish(run)


@on_site("--login", HOSTS="16")
def test_a_job_goes_through_16_nodes_and_back():
    os.environ |= {"PRTE_MCA_plm_ssh_num_concurrent": "4", "OMPI_MCA_plm_rsh_num_concurrent": "4"}
    run = start("dpm", "run", "--slurm", "--sbatch-args", ONE_SLOT_EACH, PLATE, "")
    await_world(1)
    say("dpm", "resize", "plate", 16)
    assert len(set(await_world(16))) == len(held("RUNNING")) == 16
    say("dpm", "resize", "plate", 1)
    await_world(1)
    wait_for(lambda: len(held("RUNNING")) == 1)
    finish(run)


@on_site("--login")
def test_a_job_outlasts_being_suspended_for_longer_than_its_lease():
    os.environ["DPM_GRACE"] = "0.5"  # for a lease of 6 s
    command = f"dpm run --slurm -n 2 {PLATE} ''"
    job = submit("--ntasks-per-node=1", "--exclusive", command=command, output="out.txt")
    await_world(2)
    say("scontrol", "suspend", job)
    time.sleep(14)
    assert len(held("RUNNING")) == 1
    say("scontrol", "resume", job)
    wait_for(lambda: field(job, "T") == "RUNNING")
    finish(job)


HOLDER = """
import time
from dpm._supervisor.slurm.nodes import SlurmNodes

SlurmNodes([]).want(12)
time.sleep(600)
"""


@on_site("--login")
def test_a_node_that_cannot_read_the_lease_cancels_nothing():
    os.environ["DPM_GRACE"] = "0.2"  # for a lease of 2.4 s
    supervisor = subprocess.Popen([sys.executable, "-c", HOLDER])
    wait_for(lambda: len(processes_running("lease_keeping.py hold")) == 3)
    [folder] = Path.cwd().glob(".dpm-*")
    wait_for(lambda: len(list(folder.glob("[0-9]*"))) == 3)
    holders = {it.environ()["SLURMD_NODENAME"]: it for it in processes_running("keeping.py hold")}
    # One node loses the file system, and the other gets an error at each read.
    say("nsenter", "-m", "-t", holders["host1"].pid, "mount", "-t", "tmpfs", "none", Path.cwd())
    broken = f"mount -t tmpfs none {folder} && mkdir {folder}/lease"
    say("nsenter", "-m", "-t", holders["host2"].pid, "sh", "-c", broken)
    time.sleep(7)
    assert len(held("RUNNING")) == 3
    supervisor.send_signal(signal.SIGKILL)
    await_nothing_left()


@on_site("--login")
def test_at_a_limit_on_jobs_it_uses_the_nodes_that_it_was_granted():
    put_before(
        "sbatch",
        """
        if [ "$(squeue -h | wc -l)" -ge 2 ]; then
            echo "sbatch: error: QOSMaxSubmitJobPerUserLimit" >&2
            echo "sbatch: error: Batch job submission failed: Job violates QOS policy" >&2
            exit 1
        fi""",
    )
    run = start("dpm", "run", "--slurm", "--sbatch-args", ONE_SLOT_EACH, PLATE, "")
    await_world(1)
    assert "QOSMaxSubmitJobPerUserLimit" in say("dpm", "resize", "plate", 3, status=1)
    assert len(await_world(2)) == len(held("RUNNING")) == 2
    finish(run)

    run = start("dpm", "run", "--slurm", "--sbatch-args", ONE_SLOT_EACH, "-n", 3, PLATE, "")
    wait_for(lambda: "QOSMaxSubmitJobPerUserLimit" in output())
    assert len(await_world(2)) == len(held("RUNNING")) == 2
    finish(run)

    script = f"""if True:
        import os, time, dpm

        def where(_):
            time.sleep(0.5)
            return os.uname().nodename

        with dpm.Executor(3, slurm={ONE_SLOT_EACH!r}) as pool:
            print("hosts:", len(set(pool.map(where, range(20)))))
    """
    assert "hosts: 2" in say(sys.executable, "-c", script)


@on_site("--login")
def test_a_filters_refusal_is_shown_whatever_it_says():
    put_before(
        "sbatch",
        """
        echo "sbatch: error: Your session timed out. Give --account, and try again" >&2
        echo "sbatch: error: Batch job submission failed: Unspecified error" >&2
        exit 1""",
    )
    assert start("dpm", "run", "--slurm", PLATE, "").wait(20) == 1
    assert "Give --account, and try again" in output()


def slots_with(*arguments):
    from dpm._supervisor.slurm.nodes import SlurmNodes

    nodes = SlurmNodes(arguments)
    nodes.want(1)
    [slots] = wait_for(nodes.hosts).values()
    [job] = held("RUNNING")
    cpus = int(field(job, "C"))
    nodes.close()
    await_nothing_left()
    return slots, cpus


@on_site("--login", NODES="host[0-2] CPUs=4 Sockets=1 CoresPerSocket=4 ThreadsPerCore=2")
def test_where_cpus_are_cores_all_are_used():
    assert slots_with() == (4, 4)
    assert slots_with("--tasks-per-node=2", "--nodes=1-1") == (2, 2)


@on_site("--login", NODES="host[0-2] CPUs=8 Sockets=2 CoresPerSocket=2 ThreadsPerCore=2")
def test_where_cpus_are_threads_a_core_is_a_slot():
    assert slots_with() == (4, 8)


@on_site("--three")
def test_a_header_with_tasks_per_node_is_inherited():
    command = f"dpm run --slurm -n 4 {PLATE} ''"
    job = submit("--nodes=1", "--tasks-per-node=2", command=command, output="out.txt")
    assert len(set(await_world(4))) == 2
    assert [field(it, "C") for it in held("RUNNING")] == ["2"]
    finish(job)


@on_site("--three")
def test_the_last_task_of_an_array_returns_its_nodes():
    command = f"[ $SLURM_ARRAY_TASK_ID = 0 ] && exec sleep 600; dpm run --slurm {PLATE} ''"
    array = submit("--array=0-1", "-N2", "--ntasks-per-node=1", command=command, output="out.txt")
    await_world(2)
    before = field(f"{array}_0", "N"), field(f"{array}_1", "D")
    say("dpm", "resize", "plate", 1)
    wait_for(lambda: (field(f"{array}_0", "N"), field(f"{array}_1", "D")) == (before[0], "1"))
    say("scancel", f"{array}_0")
    finish(f"{array}_1")
