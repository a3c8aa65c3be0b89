"""The descriptors that a supervisor needs, and the relays that keep a cluster's few."""

import concurrent.futures as cf
import json
import os
import signal
import threading

import dpm
import psutil
import pytest
from dpm._base import connections
from dpm._cluster.caller import processes
from support import DPM, processes_with, wait_for


def count_descriptors():
    return psutil.Process().num_fds()


def test_members_beyond_the_first_few_cost_the_caller_no_descriptors(here, monkeypatch, capsys):
    monkeypatch.setattr(processes, "_MOST_PORTS", 1)
    monkeypatch.setenv("DPM_GRACE", "1")
    before = count_descriptors()
    with dpm.Cluster(3) as cluster:
        cluster["large"] = bytes(3_000_000)
        cluster.execute("import os, sys, time; pid = os.getpid()", setup=True)
        few = count_descriptors()
        cluster.resize(6)
        wait_for(lambda: count_descriptors() <= few)
        assert cluster["large"] == [bytes(3_000_000)] * 6
        cluster.execute("print(f'é{world.rank}'); os.write(2, b'raw %d\\n' % world.rank)")
        out, err = capsys.readouterr()
        assert all(f"[{n}] é{n}" in out and f"[{n}] raw {n}" in err for n in range(6))

        job = cluster.submit(lambda world: threading.Event().wait(100))
        wait_for(job.running)
        cluster.interrupt()
        assert isinstance(job.exception(), cf.CancelledError)

        cluster.resize(3)
        with pytest.raises(dpm.MemberLost, match=r"rank \d "):
            cluster.execute("world.rank and os.abort()")
        assert len(cluster["pid"]) == 3
        relays = set(processes_with("cmdline", "_cluster.caller.relay")) & set(here.processes())
        os.kill(relays.pop(), signal.SIGKILL)
        with pytest.raises(dpm.MemberLost, match="a relay died"):
            cluster.execute("time.sleep(100)")
        assert len(cluster["pid"]) == 3
    wait_for(lambda: count_descriptors() <= before)


def test_a_job_that_recovers_costs_its_supervisor_one_for_each_process(launcher):
    script = """
        import dpm, psutil

        def count(world):
            parents = psutil.Process().parents()
            supervisor = next(it for it in parents if "--recover" in it.cmdline())
            for step in world.steps(3):
                if step != 1 and world.comm.allreduce(1) and world.rank == 0:
                    print(supervisor.num_fds() - world.size)

        dpm.run(count, schedule={1: 6})
    """
    done = launcher.run([*DPM, "run", "--recover", "-n", 2, launcher.write(script)], n=None)
    at_two, at_six = map(int, done.stdout.split())
    assert at_six <= at_two <= 12


def test_a_server_takes_many_clients_that_come_at_once():
    def echo(connection, request):
        with connection:
            connections.send_json(connection, request["pid"])

    def ask(number):
        start.wait()
        hello = {"ask": "link", "launch": 0, "host": "a", "pid": number, "is_launched": True}
        with connections.connect(server.address, hello) as connection:
            return json.loads(connection.recv_bytes())

    server, start = connections.Server(echo, None), threading.Barrier(300)
    try:
        with cf.ThreadPoolExecutor(300) as threads:
            assert list(threads.map(ask, range(300))) == list(range(300))
    finally:
        server.close()
