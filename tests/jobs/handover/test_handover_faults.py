"""Whatever fails in a handover, at whichever moment, nothing is lost and nothing is done twice."""

import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import DPM, all_gone, wait_for

# In a successor, the file `fault` says what to do at which moment.
SCRIPT = """
import os, signal, sys, time
from pathlib import Path
import numpy as np

def is_successor():
    return os.environ["DPM_LAUNCH"] != "0"

def reach(moment):
    if is_successor() and os.path.exists("fault"):
        at, _, action = Path("fault").read_text().partition(": ")
        if at == moment:
            exec(action, globals())

def die():
    os.kill(os.getpid(), signal.SIGKILL)

def pause():
    Path("paused").touch()
    while os.path.exists("fault"):
        time.sleep(0.01)

def follow(call, path):
    if call == "send" or (call == "open" and ".data/" in path):
        reach("fetch")
    elif call == "mkdir" and path.endswith(".data"):
        print(path, file=open("lent", "a"))

def main(world, factor):
    world.array("u", 12)
    world.drop("u")  # which no later entry must take for the array below
    u = world.array("u", 12, init=range)
    world.array("ballast", 100_000)  # too large to be enclosed
    reach("set-up")
    world.rank or print(*(member.host for member in world.members), flush=True)
    for step in world.steps():
        if world.rank == 0:
            with open("steps", "a") as log:
                print(step, file=log)
        while os.path.exists("long step") and not is_successor():
            Path("held").touch()
            time.sleep(0.01)
        u.local += step * factor
        time.sleep(PAUSE)
        if world.comm.bcast(os.path.exists("stop")):
            return (u.gather() == [n + step * (step + 1) // 2 for n in range(12)])

factor, PAUSE = 1, 0.005
reach("top")
import file_calls
file_calls.follow(follow)
import dpm
try:
    result = dpm.run(main, factor, checkpoint="saved", checkpoint_every=30)
except Exception:
    result = None
    print("the script went on")
if result is not None:
    print("right" if result.all() else "WRONG")
"""
MOVE = "host0", "resize", "plate", "--hosts", "host1:2"
NO_TCP = ["--listen", "off"]


@pytest.fixture
def job(network, with_file_calls):
    def start(*flags, before_run="", **env):
        text = SCRIPT.replace("import dpm\n", f"import dpm\n{before_run}\n")
        script = network.launcher.write(text, "plate.py")
        network.start(*DPM, "run", "-n", 2, *flags, script, **env)
        assert network.next_world() == ["host0", "host0"]
        return network

    return start


def logged_steps(network):
    return [*map(int, (network.launcher.folder / "steps").read_text().split())]


def finish(network):
    (network.launcher.folder / "stop").touch()
    rest = network.job.stdout.read()
    said = network.launcher.finish(network.job).stderr
    assert rest.split()[-1:] == ["right"] and "went on" not in rest, rest + said
    return said


def require_each_step_once(network):
    steps = logged_steps(network)
    assert steps == [*range(len(steps))]


def begin_move(network, fault, status):
    """Return the future of what the shell says, once the successor has paused."""
    network.launcher.write(f"{fault}: pause()", "fault")
    future = ThreadPoolExecutor().submit(network.dpm, *MOVE, status=status)
    wait_for((network.launcher.folder / "paused").exists)
    return future


@pytest.mark.parametrize(
    "listen",
    [["--listen", "host0"], pytest.param(NO_TCP, marks=pytest.mark.slow)],
    ids=["tcp", "folder"],
)
def test_the_old_launch_outlives_each_failure_of_the_new(job, listen):
    network = job(*listen)
    faults = {"fetch: die()": "ended with status", "set-up: 1 / 0": "ZeroDivisionError"}
    if listen != NO_TCP:
        faults["top: die()"] = faults["set-up: die()"] = "ended with status"
    else:
        faults["top: PAUSE = 0"] = "PAUSE was 0.005, but is now 0"
        faults["top: factor = 2"] = "factor was 1, but is now 2"
        faults["top: main.__code__ = (lambda world, factor: 0).__code__"] = (
            "code of main has changed"
        )
    for fault, cause in faults.items():
        network.launcher.write(fault, "fault")
        assert cause in network.dpm(*MOVE, status=1), fault
        assert not network.processes_on("host1")
    (network.launcher.folder / "fault").unlink()
    assert "2 -> 3 members" in network.dpm("host0", "resize", "plate", 3)
    assert "3 -> 2 members" in network.dpm(*MOVE)
    assert finish(network).count("no handover, so the job goes on as it is") == len(faults)
    require_each_step_once(network)


@pytest.mark.slow
def test_and_an_unknown_host_or_a_hang(job):
    network = job(DPM_SPAWN_TIMEOUT="5")
    assert "not handed over" in network.dpm(
        "host0", "resize", "plate", "--hosts", "host3", status=1
    )
    assert "did not take the data within 5 s" in begin_move(network, "set-up", 1).result()
    assert "did not reach its dpm.run within 5 s" in begin_move(network, "top", 1).result()
    finish(network)
    require_each_step_once(network)


def test_and_the_death_of_one_that_waits_for_a_long_step(job):
    network = job()
    network.launcher.write("", "long step")
    wait_for((network.launcher.folder / "held").exists)
    future = ThreadPoolExecutor().submit(network.dpm, *MOVE, status=1)
    wait_for(lambda: "ready" in network.dpm("host0", "status", "plate"))
    subprocess.run(["kill", "-KILL", *network.processes_on("host1")], capture_output=True)
    assert "before it had the job" in future.result()
    (network.launcher.folder / "long step").unlink()
    finish(network)
    require_each_step_once(network)


def test_and_a_folder_that_is_full_or_gone(job):
    network = job(*NO_TCP)
    network.launcher.write("top: die()", "fault")
    network.dpm(*MOVE, status=1)  # for which the folder is made
    (network.launcher.folder / "fault").unlink()
    (folder,) = network.launcher.folder.glob("names/*.post")
    assert network.inside("mount", "-t", "tmpfs", "-o", "size=200k", "none", folder).returncode == 0
    assert "No space left" in network.dpm(*MOVE, status=1)
    assert network.inside("umount", "--lazy", folder).returncode == 0
    shutil.rmtree(folder)
    wait_for(folder.exists)
    assert "handed over to host1" in network.dpm(*MOVE)
    finish(network)
    require_each_step_once(network)


@pytest.mark.slow
def test_and_messages_that_vanish_from_the_folder(network, with_file_calls):
    """Each file that brings news is lost before anybody has seen it, and must be written again."""
    network.launcher.write(
        """
        import pathlib
        from dpm._link.folder import _HEADER

        def rename(draft, path, rename=pathlib.Path.rename, seen=set()):
            news = draft.read_bytes()[_HEADER.size :] if path.parent.suffix == ".post" else b""
            if not news or news in seen:
                return rename(draft, path)
            seen.add(news)
            open("lost", "ab").write(news)

        pathlib.Path.rename = rename
        """,
        "lossy.py",
    )
    script = network.launcher.write(SCRIPT.replace("import dpm", "import dpm, lossy"), "plate.py")
    supervisor = [sys.executable, "-c", "import lossy, dpm._cli.main as c; c.main()"]
    network.start(*supervisor, "run", *NO_TCP, "--hosts", "host2", script)
    assert network.next_world() == ["host2"]
    assert "handed over to host1" in network.dpm(*MOVE)
    finish(network)
    require_each_step_once(network)
    lost = (network.launcher.folder / "lost").read_bytes()
    assert all(topic in lost for topic in (b"stopped\0", b"verdict\0", b"holding\0"))


@pytest.mark.slow
def test_the_functions_own_requests_do_not_haunt_it(network):
    script = network.launcher.write("""
        import os, dpm
        from support import all_gone, wait_for

        if os.uname().nodename == "host2":
            os.makedirs(f"successors/{os.getpid()}")

        def main(world):
            assert os.uname().nodename != "host1"
            for step in world.steps(6):
                if step == 0:
                    world.grow(1, "host1")  # which fails only in the stop
                if step == 2:
                    world.grow(2, "host2", wait=False)
                    wait_for(lambda: os.path.exists("successors"))
                    world.resize(2)
                if step == 3:
                    assert all_gone(os.listdir("successors"), within=30)
                if step == 4:
                    world.grow(1, "host2")
            return [change.new_size for change in world.history]

        if sizes := dpm.run(main):
            print(sizes)
    """)
    assert network.run(*DPM, "run", script).stdout == "[1, 2, 3]\n"


@pytest.mark.slow
def test_a_resize_that_comes_as_the_old_launch_ends_goes_to_the_new(job):
    slow = """if True:
        import atexit

        @atexit.register
        def linger():
            if not is_successor():
                Path("handed over").touch()
                while not os.path.exists("asked"):
                    time.sleep(0.01)
    """
    network = job(before_run=slow)
    with ThreadPoolExecutor() as threads:
        first = threads.submit(network.dpm, *MOVE)
        wait_for((network.launcher.folder / "handed over").exists)
        assert "2 -> 1 members" in network.dpm("host0", "resize", "plate", 1)
        second = threads.submit(network.dpm, "host0", "resize", "plate", "--hosts", "host2:2")
        (network.launcher.folder / "asked").touch()
        assert "handed over to host1" in first.result()
        assert "1 -> 2 members" in second.result() and "to host2" in second.result()
    finish(network)
    require_each_step_once(network)


def test_a_later_resize_replaces_a_handover(job):
    network = job()
    future = begin_move(network, "top", 1)
    assert "starting 2 on host1" in network.dpm("host0", "status", "plate")
    assert "2 -> 1 members" in network.dpm("host0", "resize", "plate", 1)
    assert "a later resize has replaced this one" in future.result()
    finish(network)
    require_each_step_once(network)


@pytest.mark.slow
@pytest.mark.parametrize("recover", [[], ["--recover"]], ids=["plain", "recover"])
def test_a_successor_with_the_data_outlives_the_old_launch(job, recover):
    network = job("--listen", "host0", *recover)
    old = network.pids()
    future = begin_move(network, "set-up", 0)
    os.kill(old[1], signal.SIGKILL)
    assert all_gone(old, within=30)
    (network.launcher.folder / "fault").unlink()
    assert "handed over to host1" in future.result()
    finish(network)
    require_each_step_once(network)


@pytest.mark.parametrize("moment", ["top", "fetch"])
def test_an_earlier_death_of_the_old_launch_is_one_like_any_other(job, moment):
    network = job("--listen", "host0", "--recover")
    owner = network.pids()[0]
    wait_for(lambda: list(network.launcher.folder.glob("saved/dpm-??????")))
    future = begin_move(network, moment, 1)
    os.kill(owner, signal.SIGKILL)
    assert all_gone([owner])
    if moment == "top":
        assert "the job has ended" in future.result()
    (network.launcher.folder / "fault").unlink()
    assert "was not handed over" in future.result()
    assert "launching again" in finish(network)


@pytest.mark.parametrize("moment", ["top", "set-up"])
def test_a_warning_saves_the_job_wherever_it_is(job, moment):
    network = job()
    future = begin_move(network, moment, 1)
    network.job.terminate()
    said = network.launcher.finish(network.job, 75).stderr
    assert f"saved step {len(logged_steps(network))} in" in said
    assert "SIGTERM" in future.result() or "ended before it answered" in future.result()


@pytest.mark.parametrize("moment", ["top", "set-up"])
def test_no_launch_outlives_its_supervisor(job, moment):
    network = job()
    wait_for(lambda: list(network.launcher.folder.glob("saved/dpm-??????")))
    future = begin_move(network, moment, 1)
    network.job.kill()
    network.launcher.finish(network.job, -signal.SIGKILL)
    assert "ended before it answered" in future.result()
    assert "resuming from" in finish(job())
    assert not network.launcher.traces()


def test_each_handover_through_a_folder_has_new_names(job):
    """NFS would remember for a minute that the earlier ones had gone."""
    network = job(*NO_TCP)
    network.launcher.write("set-up: 1 / 0", "fault")
    network.dpm(*MOVE, status=1)
    (network.launcher.folder / "fault").unlink()
    network.dpm(*MOVE)
    lent = (network.launcher.folder / "lent").read_text().splitlines()
    assert len(set(lent)) == len(lent) == 4 and not any(map(os.path.exists, lent))
    finish(network)
