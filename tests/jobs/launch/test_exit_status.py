"""mpiexec can exit with 0 although the script has not finished. `dpm run` must not."""

import os
import signal

import pytest
from network import HOSTS, PLATE
from support import DPM, wait_for

MODES = [
    [],
    pytest.param(["--listen", "off"], marks=pytest.mark.slow),
    pytest.param(["--recover", "--relaunches", "0"], marks=pytest.mark.slow),
]


@pytest.mark.parametrize("flags", MODES)
def test_a_host_whose_processes_are_all_killed(network, flags):
    network.start(*DPM, "run", *flags, "--hosts", "host0,host1", PLATE, "")
    network.next_world()
    for pid in sorted(map(int, network.processes_on("host1"))):
        os.kill(pid, signal.SIGSTOP)
    for pid in map(int, network.processes_on("host1")):
        os.kill(pid, signal.SIGKILL)
    assert "right" not in network.launcher.finish(network.job, status=None).stdout


@pytest.mark.slow
def test_a_lost_host_counts_although_rank_0_has_finished(network, launcher):
    script = launcher.write("""
        import os, pathlib, time
        pathlib.Path(os.uname().nodename).touch()
        time.sleep(60 * (os.uname().nodename == "host1"))
    """)
    network.start(*DPM, "run", "--hosts", "host0,host1", script)
    wait_for(lambda: len(list(launcher.folder.glob("host?"))) == 2)
    for number in signal.SIGSTOP, signal.SIGKILL:
        for pid in map(int, network.processes_on("host1")):
            os.kill(pid, number)
    launcher.finish(network.job, status=None)


@pytest.mark.parametrize("flags", MODES)
def test_a_working_directory_that_one_host_lacks(network, launcher, flags):
    script = launcher.write("import dpm\nprint(dpm.run(lambda world: 'finished'))")
    inside = 'mkdir /dev/shm/work && cd /dev/shm/work && exec "$@"'  # each host has its own
    run = [*DPM, "run", *flags, "--hosts", "host0,host1", script]
    done = network.run("sh", "-c", inside, HOSTS, *run, status=None, DPM_SPAWN_TIMEOUT="20")
    assert "finished" not in done.stdout
    assert "--recover" in flags or "/dev/shm/work" in done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "status"), [("os._exit(0)", 0), ("sys.exit(7)", 7), ("os.abort()", None)]
)
def test_the_scripts_own_status_stands(network, launcher, ending, status):
    script = launcher.write(f"import os, sys\nif os.uname().nodename == 'host1':\n    {ending}")
    network.run(*DPM, "run", "--hosts", "host0,host1", script, status=status)
