"""dpm.Job, whose members run different code."""

WORKER = """
    import sys, time, dpm
    from support import EXITS_EARLY

    with dpm.Job() as job:
        me = job.members[job.comm.rank].name
        while job.comm:
            names = [member.name for member in job.members]
            if me == "evictor" and "victim" in names and "quitter" not in names:
                job.remove(names.index("victim"))
            elif me == "quitter" or (me == "evictor" and "victim" not in names):
                assert sys.argv[1:] == ["two words", "é"]
                job.leave()
            else:
                job.poll()
                time.sleep(0.001)
        assert not (EXITS_EARLY and job.poll())  # one that parks sees later changes
"""


def test_members_evict_and_leave_by_themselves(launcher):
    launcher.write(WORKER, "worker.py")
    script = """
        import sys, time, dpm
        from support import have_left

        with dpm.Job() as job:
            first = job.comm
            command = [sys.executable, "worker.py", "two words", "é"]
            job.spawn(command, 3, ["victim", "quitter", "evictor"])
            assert not first
            pids = [member.pid for member in job.members[1:]]
            while True:
                print(*(member.name for member in job.members))
                if job.comm.size == 1:
                    break
                while not job.poll():
                    time.sleep(0.001)
            print(have_left(pids))
    """
    assert launcher.python(script, n=1).stdout.splitlines() == [
        "member-0 victim quitter evictor",
        "member-0 victim evictor",
        "member-0 evictor",
        "member-0",
        "True",
    ]


def test_requests_in_flight_survive_a_change_of_the_pool(launcher):
    script = """
        import os, sys, dpm, psutil
        from support import have_left, wait_for

        with dpm.Job() as job:
            if job.comm.rank > 0:
                open(str(os.getpid()), "w").close()
                job.leave()
            else:
                job.spawn([sys.executable, __file__], 4)
                pids = [member.pid for member in job.members[2:]]
                for pid in (member.pid for member in job.members[1:]):  # until all five have asked
                    wait_for(lambda: os.path.exists(str(pid)))
                    wait_for(lambda: psutil.Process(pid).status() == psutil.STATUS_SLEEPING)
                sizes = []
                while job.comm.size > 1:
                    sizes += [job.comm.size] if job.poll() else []
                print(sizes, have_left(pids))
    """
    assert launcher.python(script).stdout == "[5, 4, 3, 2, 1] True\n"


def test_the_owner_can_be_removed(launcher):
    script = """
        import dpm

        with dpm.Job() as job:
            if (first_rank := job.comm.rank) == 1:
                job.remove(0)
                print([member.id for member in job.members], job.comm.rank)
            else:
                while not job.poll():
                    pass
                assert bool(job.comm) == (first_rank == 2)
    """
    assert launcher.python(script, n=3).stdout == "[1, 2] 0\n"


def test_bad_calls_leave_the_job_intact(launcher):
    launcher.write("not a program", "plain.txt")
    script = """
        import sys, dpm, pytest

        with dpm.Job() as job:
            if job.comm.rank == 1:
                with pytest.raises(dpm.UsageError, match="only the owner"):
                    job.spawn("true")
            for call, error, words in [
                (lambda: job.spawn("no-such-program"), dpm.SpawnError, "no such program"),
                (lambda: job.spawn("./plain.txt"), dpm.SpawnError, "not an executable file"),
                (lambda: job.spawn([]), ValueError, "empty"),
                (lambda: job.spawn("true", 0), ValueError, "at least 1"),
                (lambda: job.spawn("true", 10**6), ValueError, "1000002 processes are above"),
                (lambda: job.spawn("true", 2, ["a"]), ValueError, "1 names were given for 2"),
                (lambda: job.spawn("true", 1, "a"), TypeError, "list of strings"),
                (lambda: job.spawn("true", 1, ["a" * 64]), ValueError, "1 to 63 bytes"),
                (lambda: job.remove(2), ValueError, "there is no rank 2"),
            ] * (job.comm.rank == 0):
                with pytest.raises(error, match=words):
                    call()
            assert job.comm.allreduce(1) == 2
            if job.comm.rank == 0:
                job.remove(1)
                with pytest.raises(ValueError, match="cannot remove every member"):
                    job.leave()
        with pytest.raises(dpm.UsageError, match="closed"):
            job.poll()
        job.close()
        print("done")
    """
    assert launcher.python(script).stdout.count("done") == 2


def test_an_error_inside_the_block_ends_the_job(launcher):
    script = """
        import dpm

        with dpm.Job() as job:
            job.comm.recv() if job.comm.rank else 1 / 0
    """
    assert "ZeroDivisionError" in launcher.python(script, status=None).stderr


def test_without_a_launcher_the_output_of_every_spawn_arrives(launcher):
    script = """
        import os, dpm

        def fn(world):
            for step in world.steps(3):
                if world.rank == step:
                    os.write(1, b"out %d\\n" % step)
                    os.write(2, b"error %d\\n" % step)

        dpm.run(fn, schedule={1: 2, 2: 3})
    """
    done = launcher.python(script, n=None)
    assert sorted(done.stdout.splitlines()) == ["out 0", "out 1", "out 2"]
    assert sorted(done.stderr.splitlines()) == ["error 0", "error 1", "error 2"]
