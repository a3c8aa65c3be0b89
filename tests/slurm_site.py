"""Running a test's steps inside the Slurm of slurm.sh, and what those steps share."""

import functools
import inspect
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
from support import IS_MPICH, ROOT, needs, wait_for

PLATE = ROOT / "tests/plate.py"
ONE_SLOT_EACH = "--exclusive --ntasks=1"
# Or each launch would spend a second looking for other networks.
SETTINGS = {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "^ofi,openib,uct"}
# MPICH's address for UCX can be too long for Slurm's PMI.
FOR_SRUN = {"MPIR_CVAR_CH4_NETMOD": "ofi"}


@functools.cache
def obstacle():
    if not shutil.which("slurmctld", path="/usr/sbin"):
        return "Slurm is not installed (apt install slurmctld slurmd slurm-client munge)"
    namespaces = "--net", "--time", "--pid", "--mount-proc"
    if subprocess.run(["unshare", *namespaces, "--fork", "true"]).returncode:
        return "the test's Slurm needs the right to make network, mount, time and pid namespaces"
    return None


def run_in_slurm(launcher, *words, env=()):
    import pytest

    if reason := obstacle():
        pytest.skip(reason)
    path = f"{Path(sys.executable).parent}:{launcher.environment()['PATH']}"
    return launcher.run([ROOT / "tests/slurm.sh", *words], n=None, env=dict(env, PATH=path))


def can_srun_mpi():
    """A Slurm that is only unpacked has no working PMIx, which Open MPI needs."""
    return IS_MPICH or "DPM_TEST_SLURM" not in os.environ


def needs_srun(test):
    return needs(can_srun_mpi(), "a Slurm with PMIx")(test)


def on_site(mode, **site):
    """Make a test of a function, which then runs in a process beside that Slurm.

    ``site`` has the variables of slurm.sh, without DPM_TEST_.
    """
    env = SETTINGS | {f"DPM_TEST_{name}": value for name, value in site.items()}

    def decorate(steps):
        def test(launcher):
            file, name = inspect.getfile(steps), steps.__name__
            call = f"import runpy; runpy.run_path({file!r})[{name!r}].steps()"
            try:
                run_in_slurm(launcher, mode, sys.executable, "-c", call, env=env)
            finally:
                for path in launcher.folder.glob("*.txt"):
                    print(f"{path.name}:\n{path.read_text()}")

        test.steps = steps
        return test

    return decorate


def say(*words, status=0):
    """Run a command, and return all that it printed."""
    done = subprocess.run(
        list(map(str, words)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert done.returncode == status, done.stdout
    return done.stdout.strip()


def start(*words, output="out.txt"):
    with open(output, "w") as file:
        return subprocess.Popen(list(map(str, words)), stdout=file, stderr=file)


def submit(*flags, command="sleep 600", output=os.devnull):
    return say("sbatch", "--parsable", f"--output={output}", *flags, f"--wrap={command}")


def field(job, letter):
    return say("squeue", "-h", "--states=all", f"--jobs={job}", f"--format=%{letter}")


def held(state):
    """Return dpm's own jobs in that state, each with its node."""
    rows = map(str.split, say("squeue", "-h", f"--states={state}", "-o%j %i %N").splitlines())
    return {job: "".join(node) for name, job, *node in rows if name.startswith("dpm-")}


def output(name="out.txt"):
    return Path(name).read_text() if Path(name).exists() else ""


def worlds():
    """Return the hosts of each world that plate.py has printed."""
    return [line.split() for line in output().splitlines() if line.startswith("host")]


def await_world(size):
    return wait_for(lambda: [world for world in worlds()[-1:] if len(world) == size])[0]


def processes_running(text):
    found = psutil.process_iter(["cmdline"])
    return [it for it in found if text in " ".join(it.info["cmdline"] or ())]


def processes_on(host):
    """Return the processes of plate.py and of MPI that Slurm has started there."""
    found = []
    for process in psutil.process_iter(["cmdline", "environ"]):
        is_there = (process.info["environ"] or {}).get("SLURMD_NODENAME") == host
        if is_there and re.search("plate.py|[op]rted|hydra", str(process.info["cmdline"])):
            found.append(process)
    return found


def await_nothing_left():
    wait_for(lambda: not held("PENDING,RUNNING,COMPLETING") and not list(Path().glob(".dpm-*")))
    wait_for(lambda: not processes_running("lease_keeping.py") + processes_running(str(PLATE)))
    assert not list(Path().glob("slurm_job_*")) + list(Path().glob("slurm-*"))


def shrink_for_a_waiting_job(size):
    before = worlds()[-1]
    waiting = submit("--exclusive")
    wait_for(lambda: field(waiting, "r") in ("Resources", "Priority"))
    say("dpm", "resize", "plate", size)
    [freed] = set(before) - set(await_world(size))
    wait_for(lambda: field(waiting, "N") == freed)
    assert not processes_on(freed)
