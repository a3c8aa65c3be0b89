"""A cluster goes on in another launch."""

import sys

PRELUDE = """
        import os, subprocess, sys, time, dpm

        def hosts():
            cluster.execute("import os; host = os.uname().nodename")
            return " ".join(cluster["host"])

        def processes_on(host):
            return subprocess.check_output(["ip", "netns", "pids", host]).split()

        def count(world):
            u, total = world.array("u", 6), world.state(total=0)
            for step in world.steps():
                u.local += 1
                total.total += 1
                time.sleep(0.002)
                if world.comm.bcast(os.path.exists("stop")):
                    return step + 1 - total.total, (u.gather(), step + 1), world.size

        cluster = dpm.Cluster(2)
        cluster["factor"] = 2
        cluster.execute("u = world.array('u', 6, init=range); twice = 2 * factor", setup=True)
"""


def run(network, body):
    script = network.launcher.write(PRELUDE + body)
    return network.run(sys.executable, script, DPM_LISTEN="host0")


def test_it_moves_with_its_data_its_set_up_and_its_running_job(network):
    done = run(
        network,
        """
        cluster.resize(3, hosts="host1:3")
        print(hosts(), cluster["twice"], [block.tolist() for block in cluster["u.local"]])
        job = cluster.submit(count)
        cluster.resize(2, hosts="host2,host0")
        print(processes_on("host1"))
        release = [sys.executable, "-m", "dpm", "resize", "cluster", "--release", "host2"]
        subprocess.run(release, check=True, capture_output=True)
        print(processes_on("host2"))
        open("stop", "w").close()
        missed, (u, steps), size = job.result()
        print(missed, (u - steps).tolist(), size)
        cluster.execute("world.grow(1, 'host1')")
        print(hosts(), [change.new_size for change in cluster.history])
        subprocess.run([sys.executable, "-m", "dpm", "stop", "cluster"], stdout=2, check=True)
        print(cluster.size)
        """,
    )
    assert [line for line in done.stdout.splitlines() if "step" not in line] == [
        "host1 host1 host1 [4, 4, 4] [[0.0, 1.0], [2.0, 3.0], [4.0, 5.0]]",
        *["[]", "[]", "0 [0.0, 1.0, 2.0, 3.0, 4.0, 5.0] 1", "host0 host1 [3, 2, 1, 2]"],
        "0",
    ]


def test_it_goes_on_after_a_failed_handover_and_restarts_where_it_is(network):
    done = run(
        network,
        """
        def refused(hosts):
            try:
                cluster.resize(2, hosts=hosts)
            except dpm.SpawnError as error:
                return str(error)

        picky = "import os\\nif os.uname().nodename == 'host1': {}"
        cluster.execute(picky.format("1 / 0"), setup=True)
        print("ZeroDivisionError" in refused("host1:2"), "ended before" in refused("host3"))
        cluster.execute(picky.format("os.kill(os.getpid(), 9)").replace("host1", "host2"), True)
        job = cluster.submit(count)
        print("ended before" in refused("host2:2"))
        open("stop", "w").close()
        missed, (u, steps), size = job.result()
        print(missed, (u - steps).tolist(), hosts())

        cluster = dpm.Cluster(1)
        cluster.resize(2, hosts="host2:2")
        try:
            cluster.execute("import os; os.kill(os.getpid(), 9)")
        except dpm.MemberLost:
            print(hosts())
        """,
    )
    assert [line for line in done.stdout.splitlines() if "step" not in line] == [
        *["True True", "True", "0 [0.0, 1.0, 2.0, 3.0, 4.0, 5.0] host0 host0", "host2 host2"]
    ]
