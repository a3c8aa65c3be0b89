"""An executor on the three test hosts, and on their Slurm."""

import json
import os
import sys

import dpm
import pytest
from farm import hold, holders, host_of, status
from slurm_site import (
    FOR_SRUN,
    ONE_SLOT_EACH,
    SETTINGS,
    await_nothing_left,
    field,
    held,
    needs_srun,
    on_site,
    say,
    submit,
)
from support import IS_MPICH, wait_for

SWEEP = """
    import itertools, os, sys, time, dpm

    def work(x):
        time.sleep(0.01)
        return x * x

    with dpm.Executor(hosts=sys.argv[1]) as pool:
        print("host", flush=True)
        items = itertools.takewhile(lambda _: not os.path.exists("stop"), itertools.count())
        results = list(pool.map(work, items, buffersize=20))
    print("right" if results == [x * x for x in range(len(results))] else "wrong")
"""


def start_sweep(network, hosts):
    script = network.launcher.write(SWEEP, "sweep.py")
    network.start(sys.executable, script, hosts, DPM_LISTEN="host0", DPM_GRACE="3", **SETTINGS)
    network.next_world()


def hosts_of(network):
    members = json.loads(network.dpm("host0", "status", "sweep", "--json"))["members"]
    return sorted(member["host"] for member in members)


def test_it_takes_hosts_and_leaves_nothing_on_those_that_it_gives_up(network):
    start_sweep(network, "host0:1,host1:2")
    assert hosts_of(network) == ["host0", "host1", "host1"]
    assert "3 -> 4 workers" in network.dpm("host2", "resize", "sweep", "--hosts=host1:1,host2:3")
    assert hosts_of(network) == ["host1", "host2", "host2", "host2"]
    assert "4 -> 3 workers" in network.dpm("host0", "resize", "sweep", "--release=host1")
    assert not network.processes_on("host1")
    refusal = network.dpm("host0", "resize", "sweep", "--hosts=host2:3,host7:1", status=1)
    assert "a new worker on host7" in refusal
    assert hosts_of(network) == ["host2"] * 3
    network.finish()


@pytest.mark.slow
def test_it_outlives_a_host_that_goes_silent(network):
    start_sweep(network, "host0:1,host1:1,host2:2")
    assert network.inside("ip", "link", "set", "port2", "down").returncode == 0
    wait_for(lambda: hosts_of(network) == ["host0", "host1"])
    network.finish()


def test_a_group_spans_hosts_only_if_it_must(network):
    script = """
        import dpm, farm
        with dpm.Executor(ranks=2, hosts="host0:1,host1:3") as pool:
            where = lambda _: tuple(dpm.current_world().comm.allgather(farm.host_of(0.05)))
            print(sorted(set(pool.map(where, range(10)))))
    """
    done = network.run(sys.executable, network.launcher.write(script), DPM_LISTEN="host0")
    assert done.stdout == "[('host0', 'host1'), ('host1', 'host1')]\n"


@needs_srun
@on_site("--three")
def test_in_an_allocation_it_uses_the_slots_or_the_tasks_of_srun():
    with open("farm_script.py", "w") as file:
        file.write(
            "import dpm, farm\n"
            "with dpm.Executor() as pool:\n"
            "    print(pool.size, *sorted(set(pool.map(farm.host_of, [0.05] * 20))))"
        )
    os.environ.update(FOR_SRUN)
    python = [sys.executable, "farm_script.py"]
    assert say("salloc", "-Q", "-N3", "-n3", *python) == "3 host0 host1 host2"
    srun = ["srun", "-N3", "-n3", f"--mpi={'pmi2' if IS_MPICH else 'pmix'}"]
    assert say(*srun, *python).endswith("2 host1 host2")  # after any complaints by PMIx
    assert "each would do all the work" in say(*srun, "--mpi=none", *python, status=1)


@on_site("--login")
@pytest.mark.slow
def test_it_gets_nodes_from_slurm_while_tasks_wait_and_gives_them_back():
    busy = submit("--exclusive", "--nodelist=host2")
    wait_for(lambda: field(busy, "T") == "RUNNING")
    with pytest.raises(dpm.SpawnError, match="Slurm refused a node"):
        dpm.Executor(1, slurm="--partition=none")
    with dpm.Executor(3, min_workers=1, slurm=ONE_SLOT_EACH) as pool:
        assert (pool.submit(host_of).result(), len(held("RUNNING"))) == ("host0", 1)
        results = pool.map(hold, ["gate"] * 9, range(9))
        wait_for(
            lambda: pool.size == 2 and "1 node from Slurm (" in (status(pool)["waiting"] or "")
        )
        say("scancel", busy)
        wait_for(lambda: len(holders("gate")) == 3)
        open("gate", "w").close()
        assert list(results) == list(range(9))
        waiting = submit("--exclusive", "--nodes=2")
        pool.resize(1)
        wait_for(lambda: field(waiting, "T") == "RUNNING")
        assert len(held("RUNNING")) == 1
    await_nothing_left()
