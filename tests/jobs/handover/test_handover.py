"""A job goes on in another launch, on other hosts."""

import json
import os
import re
import signal

import medley
import pytest
from network import PLATE
from support import DPM

BOTH_WAYS = pytest.mark.parametrize("listen", [[], ["--listen", "off"]], ids=["tcp", "folder"])


@BOTH_WAYS
def test_a_solver_moves_over_all_hosts_and_leaves_nothing_behind(network, listen):
    def status():
        return json.loads(network.dpm("host0", "status", "plate", "--json"))

    def resize(*words, status=0):
        return network.dpm("host0", "resize", "plate", *words, status=status)

    network.start(*DPM, "run", "-n", 2, *listen, PLATE, "checkpoint='saved', checkpoint_every=50")
    assert network.next_world() == ["host0", "host0"]
    before = status()
    said = resize("--hosts", "host1:2,host2")
    assert re.search(r"2 -> 3 members, .* handed over to host1, host2", said)
    assert network.next_world() == ["host1", "host1", "host2"]
    assert not any(os.path.exists(f"/proc/{member['pid']}") for member in before["members"])
    assert [bool(it["memory_bytes"]) for it in status()["members"]] == [True, True, False]
    said = network.dpm("host2", "status", "plate", status=int(bool(listen)))
    assert ("does not listen to other hosts" if listen else "3 members") in said

    assert "3 -> 1 members" in resize("--release", "host1")
    assert not network.processes_on("host1")
    assert network.next_world() == ["host2"]
    assert "release every member" in resize("--release", "host2", status=1)
    assert "not on host1" in resize("--release", "host1", status=1)
    resize("--hosts", "host0,host1")
    assert not network.processes_on("host2")
    assert network.next_world() == ["host0", "host1"]

    after = status()
    assert after["pid"] == before["pid"]
    assert after["seconds"] > before["seconds"] + 1
    assert [change["new_size"] for change in after["history"]] == [3, 1, 2]
    # The hosts' own clocks are 1,000 s apart.
    times = [change["time"] for change in after["history"]]
    assert times == sorted(times) and times[-1] - times[0] < after["seconds"]
    rival = network.inside(*DPM, "run", PLATE, f"checkpoint='{network.launcher.folder}/saved'")
    assert "another job is keeping its checkpoints" in rival.stderr
    said = resize(2, "--release", "host0")
    assert "`dpm run` itself is on host0" in said
    assert network.next_world() == ["host1", "host1"]
    assert network.finish().count("dpm: handed over to") == 4
    assert not network.launcher.traces()


def test_every_kind_of_data_and_loop_goes_along(network):
    script = network.launcher.write("""
        import dpm, medley

        def steer(world, number):
            if number == 1:
                world.grow(1, "host1")
            if number == 4:
                world.resize(2)
            if number == 7:
                world.grow(2, "host2")
            if number in (2, 8) and world.rank == 0:
                print(*(member.host for member in world.members), flush=True)

        if result := dpm.run(medley.medley, steer, schedule={("main", 3): 2}):
            print(result)
    """)
    done = network.run(*DPM, "run", "-n", 2, script)
    worlds = ["host0 host0 host1", "host0 host0 host2 host2"]
    assert done.stdout.splitlines() == [*worlds, medley.answer()]
    assert "never fired" not in done.stderr


@BOTH_WAYS
def test_data_that_is_too_large_to_go_with_the_messages(network, listen):
    script = network.launcher.write("""
        import dpm, numpy as np

        WHOLE = np.arange(3 * 400_000.0).reshape(3, -1)
        ITEMS = [f"item {n}" for n in range(30_000)]
        RECORD = np.dtype([("a", ">i4"), ("b", "M8[s]")], align=True)

        def main(world):
            u = world.array("u", WHOLE.shape, axis=1, halo=1, init=lambda a, b: WHOLE[:, a:b])
            point = world.array("point", 1, ">f4", init=lambda a, b: [7] * (b - a))
            rows = world.rows("rows", lambda: np.full((50_000, 2), world.rank + 1).astype(RECORD))
            items = world.rows("items", ITEMS.copy)
            count = world.tally("count")
            for step in world.steps(3):
                count.add(1)
                if step == 0:
                    world.grow(1, "host1")
            total = world.comm.allreduce(int(rows.local["a"].sum()))
            facts = np.array_equal(u.gather(), WHOLE), point.gather(), total, count.total()
            facts += (world.comm.allreduce(items.local) == ITEMS * 2,)
            world.rank or print(*facts, rows.local.dtype == RECORD)

        dpm.run(main)
    """)
    done = network.run(*DPM, "run", "-n", 2, *listen, script)
    assert done.stdout == "True [7.] 300000 8 True True\n"


def test_it_is_one_job_to_its_script(network):
    script = network.launcher.write("""
        import os, sys, dpm

        def first(world):
            world.rank or print("first is computed", flush=True)
            return world.size

        def failing(world):
            world.resize(0)

        def second(world, start):
            for step in world.steps(4):
                if step in (0, 2):
                    world.grow(1, f"host{step // 2 + 1}")
            return start, world.generation, [change.new_size for change in world.history]

        launch = os.environ["DPM_LAUNCH"]
        start = dpm.run(first, result="all")
        try:
            dpm.run(failing)
        except ValueError:
            start += 10
        if result := dpm.run(second, start):
            print(launch, *result, flush=True)
        if size := dpm.run(lambda world: world.size):
            print(size, flush=True)
            sys.exit(7)
    """)
    done = network.run(*DPM, "run", script, status=7)
    assert done.stdout.splitlines() == ["first is computed", "2 11 2 [2, 3]", "3"]


@pytest.mark.parametrize(
    ("earlier", "cause"),
    [
        ("dpm.run(lambda world: (x for x in ()))", "its earlier run of <lambda> was not kept"),
        ("dpm.run(id, comm=MPI.COMM_SELF)", "a part of"),
    ],
)
def test_a_job_whose_past_cannot_be_repeated_stays(network, earlier, cause):
    script = network.launcher.write(f"""
        import dpm
        from mpi4py import MPI

        def main(world):
            try:
                world.grow(1, "host1")
            except dpm.SpawnError as error:
                world.rank or print(error)

        {earlier}
        dpm.run(main)
    """)
    assert cause in network.run(*DPM, "run", "-n", 2, script).stdout


def test_a_successor_never_gets_the_result_of_another_call(network):
    script = network.launcher.write("""
        import os, time, dpm

        def solve(world, case):
            for step in world.steps(2):
                if case == 1 and step == 0:
                    world.grow(1, "host1", wait=False)
                    while not os.path.exists("refused"):
                        time.sleep(0.01)
            return case

        for case in range(3):
            if not os.path.exists(f"{case}.txt"):
                result = dpm.run(solve, case)
                print(result, file=open(f"{case}.txt", "w"), end="", flush=True)
    """)
    network.start(*DPM, "run", script)
    assert any("case was 0, but is now 1" in line for line in network.job.stderr)
    network.launcher.write("", "refused")
    network.launcher.finish(network.job)
    assert [(network.launcher.folder / f"{n}.txt").read_text() for n in range(3)] == [*"012"]


def test_a_size_that_cannot_be_is_refused_at_once(network):
    network.start(*DPM, "run", PLATE, "script={0: 'world.array(\"wide\", 4, halo=2)'}")
    assert network.next_world() == ["host0"]
    assert "1 -> 2 members" in network.dpm("host0", "resize", "plate", 2)
    said = network.dpm("host0", "resize", "plate", "--hosts", "host1:3", status=1)
    assert "arrays allow 2 members, not 3" in said
    assert "handover" not in network.finish()


def test_a_successor_recovers_from_a_death(network):
    words = ["run", "--recover", "--listen", "host0", "-n", 2]
    network.start(*DPM, *words, PLATE, "checkpoint='saved', checkpoint_every=20")
    assert network.next_world() == ["host0", "host0"]
    network.dpm("host0", "resize", "plate", "--hosts", "host1:2")
    assert network.next_world() == ["host1", "host1"]
    os.kill(network.pids("host1")[1], signal.SIGKILL)
    assert network.next_world() == ["host1", "host1"]
    assert re.search("recovered in place|launching again", network.finish())


@pytest.mark.parametrize("options", ["checkpoint='saved'", ""])
def test_stop_saves_if_it_can(launcher, options):
    job = launcher.start([*DPM, "run", "-n", 2, PLATE, options])
    assert job.stdout.readline()
    assert launcher.dpm("stop", "plate").endswith("plate: stopped\n")
    assert bool(list(launcher.folder.glob("saved/dpm-*"))) == bool(options)
    said = launcher.finish(job, 75).stderr
    assert ("and stopped, as asked" if options else "nothing was saved") in said
