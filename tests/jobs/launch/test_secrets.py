"""Neither the environment nor a key may be readable on the network, or in a command line."""

import re
import sys

import pytest
from network import HOSTS
from slurm_site import FOR_SRUN, SETTINGS, can_srun_mpi, run_in_slurm
from support import DPM, IS_MPICH, MPIEXEC, ROOT

WIRETAP = [sys.executable, ROOT / "tests/wiretap.py", "tapped"]
SECRET = "hunter2-4711"  # which the wiretap puts into the command's environment

SHOW = """
    import os, sys, dpm

    def show(world=None):
        print("sees", os.uname().nodename, os.environ["PYTHON_API_TOKEN"][::-1], flush=True)
"""
JOB = f"""{SHOW}
    def main(world):
        u = world.array("u", 100_000, init=range)
        for step in world.steps(4):
            if step == 1:
                world.grow(1, sys.argv[1])
            if step == 2 and sys.argv[2:]:
                world.grow(1, sys.argv[2])
        show()
        return u.gather()

    if (result := dpm.run(main)) is not None:
        print("sum", int(result.sum()))
"""


def check(launcher, printed, hosts):
    """The members' output is in clear, which shows that the wiretap hears the launcher."""
    assert sorted(re.findall(rf"sees (\w+) {SECRET[::-1]}", printed)) == hosts, printed
    tapped = (launcher.folder / "tapped").read_bytes()
    assert b"python" in tapped and len(tapped) > 10_000
    for pattern in SECRET.encode(), rb"(?<![0-9a-f])[0-9a-f]{64}(?![0-9a-f])":
        assert not (found := re.search(pattern, tapped)), tapped[found.start() - 300 : found.end()]
    assert (launcher.folder / "names/key").read_bytes() not in tapped
    return tapped


@pytest.mark.parametrize("flags", [[], pytest.param(["--recover"], marks=pytest.mark.slow)])
def test_a_launch_a_spawn_and_a_handover(network, launcher, flags):
    run = [*DPM, "run", "--listen", "host0", *flags, "--hosts", "host0,host1"]
    done = network.run(*WIRETAP, *run, launcher.write(JOB), "host1", "host2")
    tapped = check(launcher, done.stdout, ["host0", "host1", "host1", "host2"])
    assert "sum 4999950000" in done.stdout
    assert SECRET[::-1].encode() in tapped


@pytest.mark.slow
@pytest.mark.skipif(IS_MPICH, reason="its mpiexec itself sends the whole environment")
def test_a_spawn_under_plain_mpiexec(network, launcher):
    script = launcher.write(JOB.replace("        show()", "        world.rank == 2 and show()"))
    mpiexec = [MPIEXEC, "--allow-run-as-root", "--host", "host0,host1"]
    done = network.run(
        *WIRETAP, *mpiexec, sys.executable, script, "host1", **launcher.library_path()
    )
    check(launcher, done.stdout, ["host1"])


@pytest.mark.slow
def test_a_cluster_and_an_executor(network, launcher):
    script = f"""{SHOW}
    with dpm.Cluster({1 + IS_MPICH}, hosts="host0,host1") as cluster:
        cluster.resize(2)
        cluster.run(show)
    with dpm.Executor(1, hosts="host2") as pool:
        pool.submit(show).result()
    """
    done = network.run(*WIRETAP, sys.executable, launcher.write(script))
    check(launcher, done.stdout, ["host0", "host1", "host2"])


@pytest.mark.slow
@pytest.mark.parametrize("way", ["allocation", "slurm", *["srun"] * can_srun_mpi()])
def test_launches_through_slurm(launcher, way):
    run = [*DPM, "run", *{"slurm": ["--slurm"], "srun": ["--launcher", "srun"]}.get(way, [])]
    first = ["-n", "2"] if way == "slurm" else ["--hosts", "host1,host2"]
    main = "world.resize(3)" if way == "slurm" else 'world.grow(1, "host1")'
    script = launcher.write(f"""{SHOW}
    def main(world):
        for step in world.steps():
            if world.size == 3:
                return show()
            if step == 1:
                {main}

    dpm.run(main)
    """)
    if way == "slurm":
        words = [*run, "--sbatch-args=--exclusive --ntasks=1", *first, script]
    else:
        words = ["salloc", "-N3", "-n6", *run, *first, script]
    done = run_in_slurm(launcher, "--three", *WIRETAP, *words, env=SETTINGS | FOR_SRUN)
    check(launcher, done.stdout, ["host0" if way == "slurm" else "host1", "host1", "host2"])


def test_a_host_without_the_key_says_what_to_do(network, launcher):
    launcher.write("print('ran')")
    text = f"""\
        #!/bin/bash
        while [[ $1 == -* ]]; do shift; done
        exec {HOSTS} --ssh host1 "mount -t tmpfs none {launcher.folder}/names;" "${{@:2}}"
    """
    ssh = launcher.write(text, "agent")
    ssh.chmod(0o755)
    names = "PRTE_MCA_plm_ssh_agent", "OMPI_MCA_plm_rsh_agent", "HYDRA_LAUNCHER_EXEC"
    names += ("I_MPI_HYDRA_BOOTSTRAP_EXEC",)
    agents = [f"{name}={ssh}" for name in names]
    done = network.run("env", *agents, *DPM, "run", "--hosts", "host1", "script.py", status=1)
    assert "ran" not in done.stdout
    assert "host1 cannot open what dpm has encrypted" in done.stderr
    assert "copy that file to each host" in done.stderr


@pytest.mark.slow
def test_members_get_any_environment_but_what_belongs_to_a_host(network, launcher):
    script = launcher.write("""
        import os
        print(os.environ["odd name%%"] == "a\\n'b' $c \\udcff", os.environ["LARGE"].count("-"))
        print(*map(os.getenv, os.environ["OWN"].split()), "DPM_SEALED_0" in os.environ)
    """)
    own = ["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK"]
    large = "-".join(str(hash((n, n))) for n in range(4000)).replace("--", "-")
    variables = {"odd name%%": "a\n'b' $c \udcff", "LARGE": large, "OWN": " ".join(own)}
    assignments = [f"{k}={v}" for k, v in (variables | dict.fromkeys(own, "3")).items()]
    done = network.run("env", *assignments, *DPM, "run", "--hosts", "host1", script)
    assert done.stdout.splitlines() == [f"True {large.count('-')}", "None None None None False"]
