"""dpm run --recover. On Open MPI 4 and MPICH every death leads to a relaunch."""

import json
import os
import random
import select
import socket
import subprocess
import sys
import tempfile

import chaos
import medley
import pytest
from dpm import _core
from dpm._base import mpi_library
from dpm._supervisor.link_end import LinkEnd
from dpm._supervisor.monitor import Monitor
from mixture import answer
from support import DPM, needs, only_on_mpich, wait_for, without_banner

IN_PLACE = _core.has_fault_tolerance()
STEPS = 12

# Each victim, by id, dies once in the job's life, at its step.
SCRIPT = """
    import ast, os, pathlib, sys, dpm
    from mixture import mixture
    from support import wait_for

    deaths, options = map(ast.literal_eval, sys.argv[1:])

    def each_step(world, step):
        pids = world.context
        # dpm is not told of this one, and a member may wait in it for a survivor.
        line = world.cached(f"line {world.generation}", world.comm.Dup)
        line.sendrecv(None, (world.rank + 1) % world.size, source=(world.rank - 1) % world.size)
        for victims, at in deaths:
            mark = pathlib.Path(f"died-{victims}-{at}")
            if step == at and world.comm.bcast(not mark.exists()):
                if world.rank == 0:
                    mark.touch()
                    pids = dict(enumerate(pids or [])) | {m.id: m.pid for m in world.members}
                    for victim in victims:
                        os.kill(pids[victim], 9)
                    wait_for(world._entry.job.has_lost)  # or the run could end before the news
                world.comm.Split(0)  # which the death cuts short

    from mpi4py import MPI
    pids = MPI.COMM_WORLD.allgather(os.getpid())
    for _ in range(2):
        result = dpm.run(mixture, 12, each_step, context=pids, **options)
    if result:
        print(result)
"""


def recover(launcher, n, deaths, status=0, **options):
    words = [*DPM, "run", "--recover", "-n", n, launcher.write(SCRIPT), deaths, options]
    done = launcher.run(words, n=None, status=status)
    assert without_banner(done.stdout) == (answer(STEPS) + "\n") * (status == 0), done.stderr
    return done.stderr


@pytest.mark.parametrize(
    ("n", "deaths", "options"),
    [
        (4, [([1], 5)], {"size": 3}),  # a parked process takes its place
        (3, [([2], 4), ([3], 8)], {}),  # a new one does, and dies in turn
        (3, [([2], 5)], {"size": 2}),  # a parked process dies
        (5, [([1, 3], 7)], {"size": 2, "schedule": {3: 4, 9: 2}}),  # two, but not partners
    ],
)
def test_a_death_is_repaired_in_place(launcher, n, deaths, options):
    if not IN_PLACE:
        deaths = deaths[:1]  # the ids start again at a relaunch
    said = recover(launcher, n, deaths, **options)
    assert said.count("recovered in place") >= len(deaths) * IN_PLACE
    assert ("launching again" in said) != IN_PLACE, said


@pytest.mark.parametrize("n", [2, 4])
@pytest.mark.parametrize("making", ["comm.Dup()", "comm.Create(comm.group)"])
def test_a_death_while_a_communicator_is_made_is_repaired_in_place(launcher, n, making):
    script = f"""
        import os, dpm
        from mixture import mixture

        def each_step(world, step):
            comm = world.comm
            if step in (4, 8) and comm.bcast(not os.path.exists(f"died-{{step}}")):
                comm.Barrier()
                if world.rank == 1:
                    open(f"died-{{step}}", "w").close()
                    os.kill(os.getpid(), 9)
                {making}

        if result := dpm.run(mixture, {STEPS}, each_step):
            print(result)
    """
    done = launcher.run([*DPM, "run", "--recover", "-n", n, launcher.write(script)], n=None)
    assert without_banner(done.stdout) == answer(STEPS) + "\n", done.stderr
    assert done.stderr.count("recovered in place" if IN_PLACE else "launching again") == 2


@pytest.mark.skipif(not IN_PLACE, reason="only a launcher that outlives a death can be hurt by it")
def test_a_launcher_that_reaps_a_process_before_its_connection_closes_can_still_spawn(launcher):
    script = """
        import os, time, dpm, psutil
        from support import wait_for

        def die_with_the_connection_open():
            open("died", "w").close()
            links = psutil.net_connections("tcp4")
            server = os.environ["PMIX_SERVER_URI4"].rpartition("/")[2]
            (connection,) = (
                link.fd
                for link in links
                if link.pid == os.getpid() and ":".join(map(str, link.raddr)) == server
            )
            dying = os.getpid()
            if os.fork() == 0:
                os.setsid()
                os.closerange(0, connection)
                os.closerange(connection + 1, 4096)
                wait_for(lambda: not psutil.pid_exists(dying))
                time.sleep(0.2)  # the connection's lag
                os._exit(0)
            os.kill(os.getpid(), 9)

        def fn(world):
            for step in world.steps(3):
                if step == 2 and world.rank == 1 and not os.path.exists("died"):
                    die_with_the_connection_open()
                world.comm.Barrier()
            return [member.id for member in world.members]

        if ids := dpm.run(fn):
            print(ids)
    """
    words = [*DPM, "run", "--recover", "-n", 5, launcher.write(script)]
    done = launcher.run(words, n=None, env={"DPM_SPAWN_TIMEOUT": "30"})
    assert sorted(json.loads(done.stdout)) == [0, 2, 3, 4, 5], done.stderr


@needs(mpi_library.uses_workaround("hold-output"), "the daemon that forgets a process too soon")
@pytest.mark.parametrize("resets", [False, True])
def test_output_outlasts_a_process_until_its_server_has_closed(launcher, resets):
    client = """
        import os, socket, sys
        from dpm._recovery import output_holder

        link = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
        link.recv(1)
        output_holder.hold_for_life()
        os._exit(0)
    """
    with socket.create_server(("127.0.0.1", 0)) as server:
        words = [sys.executable, launcher.write(client), str(server.getsockname()[1])]
        process = subprocess.Popen(words, stdout=subprocess.PIPE)
        link, _ = server.accept()
    with process, link:
        link.send(b"xx" if resets else b"x")  # what is left unread makes the end a reset
        assert process.wait() == 0
        assert not select.select([process.stdout], [], [], 0.3)[0]
        link.close()
        assert process.stdout.read() == b""


@pytest.mark.parametrize(
    ("victims", "reason"), [([0], "rank 0 (pid"), ([1, 2], "no whole snapshot is left")]
)
def test_otherwise_it_relaunches_from_the_last_checkpoint_at_its_size(launcher, victims, reason):
    options = {"size": 2, "schedule": {2: 4}, "checkpoint": "saved", "checkpoint_every": 5}
    said = recover(launcher, 4, [(victims, 7)], **options)
    assert "launching again (1 of 3)" in said and "dpm-000001, at step 5" in said
    assert reason in said or not IN_PLACE


def test_a_crash_that_repeats_is_given_up_on(launcher):
    script = """
        import ctypes, dpm

        def fn(world):
            for step in world.steps(5):
                if step == 3 and world.rank == 1:
                    ctypes.string_at(0)
                world.comm.Barrier()

        dpm.run(fn, size=2)
    """
    words = [*DPM, "run", "--recover", "--relaunches", 0, "-n", 6, launcher.write(script)]
    said = launcher.run(words, n=None, status=1).stderr
    assert "giving up" in said and said.count("recovered in place") >= 3 * IN_PLACE
    assert ("the last 3 recoveries got no further than step 3" in said) == IN_PLACE


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("sys.exit(7)", 7),
        ("dpm.run(lambda world: 1 / world.rank)", 1),
        ("dpm.run(lambda world: (1 / world.rank, world.comm.Barrier()), size=2)", 1),
    ],
)
def test_the_programs_own_failure_is_not_relaunched(launcher, ending, status):
    script = launcher.write(f"import sys, dpm\nprint(__name__, sys.argv[1:])\n{ending}")
    words = [*DPM, "run", "--recover", "-n", 3, script, "a b"]
    done = launcher.run(words, n=None, status=status, env={"DPM_GRACE": "1"})
    assert "__main__ ['a b']" in done.stdout and "launching again" not in done.stderr


@needs(IN_PLACE, "fault tolerance")
def test_the_first_process_to_fail_does_not_cut_off_the_errors_of_the_rest(launcher):
    script = """
        import time
        from mpi4py import MPI

        MPI.COMM_WORLD.Barrier()
        time.sleep(0.8 * (MPI.COMM_WORLD.rank == 0))
        raise ValueError(f"the reason of rank {MPI.COMM_WORLD.rank}.")
    """
    words = [*DPM, "run", "--recover", "-n", 3, launcher.write(script)]
    said = launcher.run(words, n=None, status=1).stderr
    assert all(f"the reason of rank {rank}." in said for rank in range(3)), said
    assert "launching again" not in said


def test_nor_does_one_that_fails_before_mpi_is_initialised(launcher):
    script = """
        import os, time

        rank = int(os.environ.get("PMIX_RANK") or os.environ["PMI_RANK"])
        open(str(rank), "w").close()
        while rank == 0 and not (os.path.exists("1") and os.path.exists("2")):
            time.sleep(0.01)
        time.sleep(0.8 * (rank == 0))  # its lag
        raise ValueError(f"the reason of rank {rank}.")
    """
    words = [*DPM, "run", "--recover", "-n", 3, launcher.write(script)]
    said = launcher.run(words, n=None, status=1).stderr
    assert all(said.count(f"the reason of rank {rank}.") == 1 for rank in range(3)), said
    assert "launching again" not in said


def test_what_follows_from_ending_a_failed_job_is_no_reason_for_a_relaunch():
    monitor, link = Monitor(2), LinkEnd(0, [].append)
    monitor.greet(link, {"host": "here", "pid": 1, "is_launched": True})
    monitor.hear(link, {"status": 7})
    wait_for(lambda: monitor.is_over(os.getpid()))
    monitor.hear(link, {"give_up": "a part of the launcher died"})
    monitor.hear_of_end(link)
    assert (monitor.failure, monitor.setback) == (7, None)


@pytest.mark.parametrize("status", [0, 5])
def test_a_script_that_outlives_the_launchers_process_above_it_is_relaunched(launcher, status):
    script = f"""
        import os, signal, sys, time

        if os.environ["DPM_LAUNCH"] == "0":
            os.kill(parent := os.getppid(), signal.SIGKILL)
            while os.getppid() == parent:
                time.sleep(0.001)
            sys.exit({status})
        print("done")
    """
    done = launcher.run([*DPM, "run", "--recover", "-n", 1, launcher.write(script)], n=None)
    assert "done" in done.stdout and "launching again" in done.stderr


@needs(IN_PLACE, "a launch that ends without its launcher's help")
def test_output_that_is_lost_with_the_launcher_at_the_very_end_is_made_again(launcher):
    script = """
        import os, signal, subprocess, dpm

        if dpm.run(lambda world: True):
            if os.environ["DPM_LAUNCH"] == "0":  # the launcher dies with the answer unread
                os.kill(os.getppid(), signal.SIGSTOP)
                wait = f"until grep -q zombie /proc/{os.getpid()}/status; do sleep 0.01; done"
                subprocess.Popen(["sh", "-c", f"{wait}; kill -9 {os.getppid()}"])
            print("answer")
    """
    done = launcher.run([*DPM, "run", "--recover", "-n", 2, launcher.write(script)], n=None)
    assert done.stdout == "answer\n" and done.stderr.count("launching again") == 1


@needs(IN_PLACE, "fault tolerance")
def test_a_newcomer_that_dies_once_it_has_connected_leads_to_a_relaunch(launcher):
    dying = """
        #include <dlfcn.h>
        #include <signal.h>
        #include <stdlib.h>
        #include <unistd.h>

        int PMIx_Connect(void *processes, size_t count, void *hints, size_t hint_count)
        {
            int (*usual)(void *, size_t, void *, size_t) =
                dlsym(dlopen("libpmix.so.2", RTLD_NOW), "PMIx_Connect");
            int status = usual(processes, count, hints, hint_count);
            if (getenv("OMPI_PARENT_PORT") && unlink("doomed") == 0)
                raise(SIGKILL);
            return status;
        }
    """
    library = launcher.compile(launcher.write(dying, "dying.c"), "-shared", "-fPIC")
    launcher.write("", "doomed")
    script = launcher.write("import dpm; print(dpm.run(lambda world: world.size, size=2))")
    words = [*DPM, "run", "--recover", "-n", 1, script]
    done = launcher.run(words, n=None, env={"LD_PRELOAD": str(library)})
    assert without_banner(done.stdout).split() == ["2"]
    assert "died of signal 9" in done.stderr and "launching again" in done.stderr


def test_a_socket_that_no_record_names_is_removed_after_its_process_is_killed(launcher):
    script = """
        import os
        from dpm._base.connections import Server

        if os.environ["DPM_LAUNCH"] == "0":
            os.symlink(Server(print, None).address.path, "socket")
            os.kill(os.getpid(), 9)
    """
    launcher.run([*DPM, "run", "--recover", "-n", 1, launcher.write(script)], n=None)
    assert not os.path.exists(os.path.dirname(os.readlink(launcher.folder / "socket")))


@only_on_mpich
def test_the_shared_memory_of_killed_processes_is_removed_but_not_another_jobs(launcher):
    script = """
        import os, pathlib, re, signal, time, dpm
        from mpi4py import MPI

        MPI.COMM_WORLD.Barrier()
        if MPI.COMM_WORLD.rank == 0:
            maps = pathlib.Path("/proc/self/maps").read_text()
            os.symlink(re.search(r"/dev/shm/mpich_\\S+", maps)[0], "segment")
            while not os.path.exists("go"):
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGKILL)
        MPI.COMM_WORLD.Barrier()
    """
    process = launcher.start([*DPM, "run", "-n", 2, launcher.write(script)], n=None)
    wait_for((segment := launcher.folder / "segment").exists)
    with tempfile.NamedTemporaryFile(prefix="mpich_shm_", dir="/dev/shm") as in_use:
        launcher.write("", "go")
        launcher.finish(process, None)
        assert not segment.exists() and os.path.exists(in_use.name)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_chaos(launcher, seed):
    assert chaos.run_job(random.Random(seed), launcher.folder, steps=900)


def test_grids_buffers_and_nested_loops_are_recovered(launcher):
    script = """
        import os, time, dpm
        from medley import medley

        def each_step(world, number):
            if number == 4 and not os.path.exists("died"):
                time.sleep(1.1)  # so that a snapshot is due within the inner loop
            time.sleep(0.02)
            if number == 10 and world.rank == 1 and not os.path.exists("died"):
                open("died", "w").close()
                os.kill(os.getpid(), 9)

        if result := dpm.run(medley, each_step, checkpoint="saved", checkpoint_every=2):
            print(result)
    """
    done = launcher.run([*DPM, "run", "--recover", "-n", 3, launcher.write(script)], n=None)
    assert without_banner(done.stdout) == medley.answer() + "\n", done.stderr
    assert ("recovered in place" if IN_PLACE else "launching again") in done.stderr
