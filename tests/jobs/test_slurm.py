"""A real Slurm, with one node or three."""

import functools
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import IS_MPICH, ROOT

SLURM = ROOT / "tests/slurm.sh"
PLATE = ROOT / "tests/plate.py"
UNTIL_DONE = 'while [ "$(squeue -h)" ]; do sleep 0.1; done'


@functools.cache
def obstacle():
    if not shutil.which("slurmctld", path="/usr/sbin"):
        return "Slurm is not installed (apt install slurmctld slurmd slurm-client munge)"
    namespaces = "--net", "--time", "--pid", "--mount-proc"
    if subprocess.run(["unshare", *namespaces, "--fork", "true"]).returncode:
        return "the test's Slurm needs the right to make network, mount, time and pid namespaces"
    return None


@pytest.fixture
def in_slurm(launcher):
    if reason := obstacle():
        pytest.skip(reason)
    env = {"PATH": f"{Path(sys.executable).parent}:{launcher.environment()['PATH']}"}
    return lambda *words: launcher.run([SLURM, *words], n=None, env=env)


def test_sbatch_gives_dpm_run_its_size(in_slurm, launcher):
    command = f"dpm run {PLATE} 'schedule={{1: 1, 2: 4}}, script={{\"last\": 3}}'"
    submit = f'sbatch --ntasks=3 --output=out --error=err --wrap "$0"; {UNTIL_DONE}'
    in_slurm("bash", "-c", submit, command)
    worlds = (launcher.folder / "out").read_text().splitlines()
    assert worlds == [" ".join(["node0"] * size) for size in (3, 1, 4)] + ["right"]


def test_an_allocation_of_several_nodes_gives_dpm_run_its_hosts(in_slurm, launcher):
    script = {1: "world.grow(1, 'host2')", 2: "world.drain('host1')", 3: "world.grow(1)", "last": 4}
    command = shlex.join(["dpm", "run", str(PLATE), f"script={script}"])
    submit = f'sbatch -N3 --ntasks=4 --output=out --error=err --wrap "$0"; {UNTIL_DONE}'
    in_slurm("--three", "bash", "-c", submit, command)
    worlds = (launcher.folder / "out").read_text().replace("host", "").splitlines()
    expected = ["0 0 1 2", "0 0 1 2 2", "0 0 2 2", "0 0 2 2 0", "right"]
    assert worlds == expected, (launcher.folder / "err").read_text()


def test_under_srun_a_job_is_elastic_within_its_tasks(in_slurm, launcher):
    script = launcher.write("""
        import dpm

        def main(world):
            u = world.array("u", 6, init=range)
            for step in world.steps(5):
                if step == 2:
                    try:
                        world.resize(4)
                    except dpm.SpawnError as error:
                        world.rank or print(error)
            return [change.new_size for change in world.history], u.gather()

        if result := dpm.run(main, size=1, schedule={1: 3, 4: 2}):
            print(result[0], result[1].tolist())
    """)
    done = in_slurm(
        "srun", f"--mpi={'pmi2' if IS_MPICH else 'pmix'}", "--ntasks=3", sys.executable, script
    )
    refusal, result = done.stdout.splitlines()
    assert "srun has started cannot spawn" in refusal
    assert result == "[3, 2] [0.0, 1.0, 2.0, 3.0, 4.0, 5.0]"


def test_a_job_that_is_warned_of_its_limit_goes_on_in_the_next(in_slurm, launcher):
    driver = launcher.write(
        f"""
        until_said() {{ until grep -qs "$1" out; do sleep 0.1; done; }}
        job=$(sbatch --parsable --ntasks=2 --output=out {ROOT}/examples/job.sbatch \\
              {PLATE} 'checkpoint="saved"')
        until_said 'node0 node0'
        scontrol update job=$job TimeLimit=2  # minutes, so that the warning is due
        until_said 'and stopped'
        touch stop
        until [ "$(squeue -h -j $job -o %t)" = PD ]; do sleep 0.1; done
        # Slurm would wait two minutes. It kills a job that starts in the second of its last end.
        scontrol update job=$job StartTime=now+1seconds TimeLimit=60
        {UNTIL_DONE}
        scontrol show job $job
        """,
        "driver.sh",
    )
    record = in_slurm("bash", driver).stdout
    assert "JobState=COMPLETED" in record and "Restarts=1" in record
    said = (launcher.folder / "out").read_text()
    assert "resuming from" in said and said.endswith("right\n")
