"""A notebook on a login node gets nodes from a real Slurm, and gives them back."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from jupyter_client import KernelManager
from slurm_site import ONE_SLOT_EACH, await_nothing_left, field, held, on_site, say, submit
from support import wait_for

START = f"""
import os, time, dpm

def count(world):
    u = world.array("u", 6, init=range)
    for step in world.steps():
        u.local += 1
        time.sleep(0.005)
        if world.comm.bcast(os.path.exists("stop")):
            u.local -= step + 1
            return world.comm.allreduce(u.local.tolist()), [c.new_size for c in world.history]

cluster = dpm.Cluster(1, slurm={ONE_SLOT_EACH!r})
job = cluster.submit(count)
"""


@pytest.mark.slow
@on_site("--login")
def test_a_running_job_goes_from_one_node_to_three_and_back():
    def run(code):
        def hear(message):
            content = message["content"]
            shown.append(content.get("text") or str(content.get("traceback", "")))

        reply = client.execute_interactive(code, timeout=60, output_hook=hear)
        assert reply["content"]["status"] == "ok", shown
        return "".join(shown)

    def shrink_for_a_waiting_job(size):
        waiting = submit("--exclusive")
        wait_for(lambda: field(waiting, "r") in ("Resources", "Priority"))
        run(f"cluster.resize({size})")
        wait_for(lambda: field(waiting, "T") == "RUNNING")
        assert len(held("RUNNING")) == size

    os.environ.update(IPYTHONDIR="jupyter", JUPYTER_RUNTIME_DIR="jupyter")
    manager, shown = KernelManager(transport="ipc", ip=os.path.abspath("k")), []
    manager.start_kernel()
    client = manager.blocking_client()
    client.start_channels()
    client.wait_for_ready(60)
    busy = [submit("--exclusive", f"--nodelist={host}") for host in ("host0", "host1")]
    wait_for(lambda: all(field(job, "T") == "RUNNING" for job in busy))
    run(START)
    growth = ThreadPoolExecutor().submit(run, "cluster.resize(3)")
    wait_for(lambda: "2 nodes from Slurm (" in "".join(shown))
    say("scancel", *busy)
    growth.result()
    assert len(held("RUNNING")) == 3
    shrink_for_a_waiting_job(2)
    shrink_for_a_waiting_job(1)
    said = run(
        "open('stop', 'w').close(); u, sizes = job.result(); print(u, max(sizes), sizes[-1])"
    )
    assert "[0.0, 1.0, 2.0, 3.0, 4.0, 5.0] 3 1" in said
    os.kill(manager.provisioner.pid, signal.SIGKILL)
    await_nothing_left()
