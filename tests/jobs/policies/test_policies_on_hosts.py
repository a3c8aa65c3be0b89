"""Jobs that size themselves, across handovers."""

import pytest
from network import HOSTS, PLATE
from support import DPM, wait_for


@pytest.mark.slow
def test_hosts_come_and_go_as_the_command_says(network):
    folder = network.launcher.folder

    def offer(text):
        network.launcher.write(text, "new").replace(folder / "hosts")

    offer("host0:1\n")
    with (folder / "said").open("w") as said:
        command = [*DPM, "run", "--discover", "cat hosts", PLATE, ""]
        network.job = network.launcher.start([HOSTS, *command], stderr=said)
    assert network.next_world() == ["host0"]
    offer("host0:1\nhost1 slots=2\n")
    assert network.next_world() == ["host0", "host1", "host1"]
    offer("host2:1\nerror: quota exceeded\n")
    wait_for(lambda: "line 2: cannot read 'error: quota" in (folder / "said").read_text())
    offer("host2:2\n")
    assert network.next_world() == ["host2", "host2"]
    wait_for(lambda: not network.processes_on("host1"))
    (folder / "stop").touch()
    assert network.job.stdout.read() == "right\n"
    network.launcher.finish(network.job)
    assert (folder / "said").read_text().count("dpm: handed over to") == 2


def test_a_policy_keeps_what_it_has_learnt_through_a_handover(network):
    """The job moves as soon as the policy asks for 2, so each launch measures one size."""
    script = network.launcher.write("""
        import os, time, dpm

        efficiency, chosen = dpm.Efficiency(0.6, [1, 2]), []

        def policy(progress):
            if size := efficiency(progress):
                chosen.append((size, sorted(progress.step_seconds), progress.seconds > 1))
            return size

        def work(world):
            world.scratch("chosen")
            for step in world.steps():
                time.sleep(0.2 / world.size)
                if world.comm.bcast(bool(chosen)):
                    if world.size == 2:
                        return os.environ["DPM_LAUNCH"], *chosen[:1]
                    world.grow(1, "host1")

        if result := dpm.run(work, policy=policy):
            print(*result)
    """)
    done = network.run(*DPM, "run", "-n", 1, script)
    assert done.stdout == "1 (2, [1, 2], True)\n", done.stderr
    assert "keeping to size 2 for an efficiency of 60%: it is 100% at 1, " in done.stderr


@pytest.mark.slow
def test_a_job_does_not_move_to_a_host_that_is_delisted_while_its_launch_starts(network):
    launcher = network.launcher
    launcher.write("host0:1\n", "hosts")
    delist = """import os
if os.environ["DPM_LAUNCH"] == "1" and os.uname().nodename == "host1":
    with open("new", "w") as file:
        print("host2:1", file=file)
    os.replace("new", "hosts")
"""
    script = launcher.write(delist + PLATE.read_text(), "plate.py")
    network.start(*DPM, "run", "--discover", "cat hosts", script, "")
    assert network.next_world() == ["host0"]
    launcher.write("host1:1\n", "new").replace(launcher.folder / "hosts")
    assert network.next_world() == ["host2"]
    network.finish()
