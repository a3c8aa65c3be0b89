"""Large checkpoints, which are written from a copy while the job computes."""

import textwrap

import pytest
from dpm import _core

pytestmark = pytest.mark.usefixtures("with_file_calls")

# A member's files are written only once the file `go` exists.
PROLOGUE = """
    import errno, os, pathlib, sys, dpm, file_calls
    import numpy as np
    from support import wait_for

    LENGTH, SAVED, GO = 5_000_000, pathlib.Path("saved"), pathlib.Path("go")

    def write_later(call, path):
        if call == "create" and path.endswith((".npy", "manifest.json")):
            wait_for(GO.exists)
            if GO.read_text() == os.path.basename(path):
                raise OSError(errno.ENOSPC, "no space")

    file_calls.follow(write_later)

    def whole():
        return sorted(path.name for path in SAVED.glob("dpm-??????"))

    def count(world):
        u = world.array("u", LENGTH, halo=1, init=np.arange)
        for step in world.steps(6):
            u.local += 1
            each_step(world, step)
        assert (u.local == np.arange(u.start, u.stop) + 6).all()
        return True

    def run(**options):
        return dpm.run(count, checkpoint=SAVED, checkpoint_every=4, result="all", **options)
"""
RESUME = """
    def each_step(world, step):
        assert step >= 4 and world.size == 1

    assert run(schedule={}, size=1, resume="changed")
"""


def run(launcher, script, **options):
    return launcher.python(textwrap.dedent(PROLOGUE) + textwrap.dedent(script), **options)


def test_the_steps_go_on_and_it_counts_without_another_step(launcher):
    script = """
        def each_step(world, step):
            if step == 5 and world.rank == 0:
                assert not whole()
                GO.touch()
                wait_for(whole)

        assert run()
    """
    assert run(launcher, script).stderr == ""
    assert not list(launcher.folder.glob("saved/*/written*"))
    assert "resuming from" in run(launcher, RESUME, n=1).stderr


def test_many_small_arrays_are_written_behind_too_and_with_few_descriptors(launcher):
    script = """
        import resource

        def many(world):
            arrays = [world.array(f"u{n}", 10, init=np.arange) for n in range(100)]
            for step in world.steps(6):
                for n, u in enumerate(arrays):
                    u.local += n
                if step == 5 and world.size == 2 and world.rank == 0:
                    assert not whole()
                    highest = max(map(int, os.listdir("/proc/self/fd")))
                    resource.setrlimit(resource.RLIMIT_NOFILE, (highest + 8, highest + 8))
                    GO.touch()
                    wait_for(whole)
            return [int(u.gather()[9]) for u in arrays] if world.size == 1 else None

        result = dpm.run(many, checkpoint=SAVED, checkpoint_every=4)
        assert result in (None, [9 + 6 * n for n in range(100)])
    """
    assert run(launcher, script).stderr == ""
    assert "at step 4" in run(launcher, script, n=1).stderr


@pytest.mark.parametrize("ending", ["pass", "world.resize(1)", "1 / world.rank"])
def test_neither_an_end_nor_a_resize_nor_an_error_cuts_it_short(launcher, ending):
    script = f"""
        import contextlib, threading

        def each_step(world, step):
            if step == 4:
                threading.Timer(0.3, GO.touch).start()
                {ending}

        with contextlib.suppress(dpm.MemberError):
            run()
        assert whole() == ["dpm-000001"]
    """
    run(launcher, script)


@pytest.mark.parametrize("name", ["array0-0.npy", "array0-1.npy", "manifest.json"])
def test_a_failure_is_reported_while_the_job_runs(launcher, name):
    script = f"""
        import contextlib, io, time

        def endless(world):
            world.array("u", LENGTH)
            world.scratch("said")
            with contextlib.redirect_stderr(io.StringIO()) as said:
                for step in world.steps(name="main"):
                    time.sleep(0.01)
                    if world.comm.bcast(bool(said.getvalue())):
                        return step, said.getvalue()

        GO.write_text({name!r})
        if result := dpm.run(endless, checkpoint=SAVED, checkpoint_every=100):
            assert result[0] < 199 and not list(SAVED.iterdir()), result
            print(result[1])
    """
    assert "checkpoint of step 100 was not written ([Errno 28]" in run(launcher, script).stdout


def test_without_room_for_a_copy_a_member_writes_before_it_goes_on(launcher):
    script = """
        import time

        def hide_memory(call, path):
            if path.endswith("meminfo"):
                raise OSError(errno.EACCES, "")
            if call == "create" and path.endswith(".npy"):
                time.sleep(0.2)  # in which a member that had a copy would go on
            if call == "create" and path.endswith("manifest.json"):
                wait_for(GO.exists)  # or the commit could rename the draft as a member looks

        def each_step(world, step):
            if step == 4:
                (path,) = SAVED.glob(f"*/array0-{world.rank}.npy")
                assert path.stat().st_size > 8 * LENGTH // 2
                world.comm.Barrier()
                GO.touch()

        file_calls.follow(hide_memory)
        assert run() and whole()
    """
    assert run(launcher, script).stderr == ""
    run(launcher, RESUME, n=1)


V1 = "memory/", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"
V2 = "", "memory.max", "memory.current", "inactive_file"


@pytest.mark.parametrize(("line", "names"), [("4:memory:", V1), ("0::", V2)])
def test_free_memory_heeds_the_limit_of_any_group_above(launcher, line, names):
    mount, limit, used, cached = names
    assert _core.count_free_bytes(bytes(launcher.folder)) == 0
    launcher.write("MemTotal:  9000 kB\nMemAvailable:   8000 kB\n", "proc/meminfo")
    launcher.write(f"3:cpu:/\n{line}/job/step\n", "proc/self/cgroup")
    assert _core.count_free_bytes(bytes(launcher.folder)) == 8000 * 1024
    for group, most in ("job", "5000"), ("job/step", "max"):
        texts = {limit: most, used: "3000", "memory.stat": f"active_file 7\n{cached} 500"}
        for name, text in texts.items():
            launcher.write(f"{text}\n", f"sys/fs/cgroup/{mount}{group}/{name}")
    assert _core.count_free_bytes(bytes(launcher.folder)) == 2500
