"""Checkpoints on a file system that fails for a moment, or for one host, or remembers too much."""

import contextlib
import os

import pytest
from dpm import _core
from dpm._checkpoint import loading
from support import DPM, wait_for

pytestmark = pytest.mark.usefixtures("with_file_calls")

# FAULT says on which ranks the files of the newest checkpoint fail, how often, and with what.
COUNT = """
    import errno, os, dpm, file_calls
    from mpi4py import MPI

    def fail(call, path):
        if call == "open" and "dpm-000003/" in path and part in path:
            if MPI.COMM_WORLD.rank in ranks and next(failures, False):
                raise OSError(code, os.strerror(code))

    def count(world):
        u = world.array("u", 8)
        for step in world.steps(7):
            u.local += 1
        return world.comm.allreduce(u.local.sum())

    ranks, times, code, part = eval(os.environ.get("FAULT", "(), 0, 0, ''"))
    failures = iter([True] * times)
    file_calls.follow(fail)
    if total := dpm.run(count, checkpoint="saved", checkpoint_every=2):
        print(total)
"""


def contents(saved):
    return {path: path.read_bytes() for path in saved.rglob("*") if path.is_file()}


def test_a_checkpoint_that_cannot_be_read_is_neither_called_damaged_nor_passed_over(launcher):
    launcher.python(COUNT)
    before = contents(launcher.folder / "saved")
    for fault in "[0, 1], 99, errno.EIO, '.npy'", "[1], 99, errno.ENOENT, ''":
        said = launcher.python(COUNT, env={"FAULT": fault}, status=1).stderr
        assert "cannot read the checkpoint" in said and "dpm-000003" in said
        assert "damaged" not in said and "remove" not in said
        assert contents(launcher.folder / "saved") == before

    done = launcher.python(COUNT, env={"FAULT": "[0, 1], 2, errno.ESTALE, ''"})
    assert done.stdout == "56.0\n" and "dpm-000003, at step 6" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("hosts", ["host0,host1", "host1,host0"])
def test_a_host_that_does_not_share_the_folder_is_named(network, launcher, hosts):
    if _core.library()[2] == 4 and hosts.startswith("host1"):
        pytest.skip("Open MPI 4 puts rank 0 on its own host")
    script = launcher.write(COUNT.replace('"saved"', '"/dev/shm/saved"'))  # each host has its own
    twice = f'"$@" -n 2 $0 && "$@" --hosts {hosts} $0'
    said = network.run("sh", "-c", twice, script, *DPM, "run", status=1).stderr
    assert "host1 cannot read the checkpoint" in said and "damaged" not in said


DIES = """
    import os, pathlib, dpm
    from support import wait_for

    def count(world):
        u = world.array("u", 4)
        for step in world.steps(4):
            u.local += 1
            if step == 3 and os.environ["DPM_LAUNCH"] == "0":
                os.kill(os.getpid(), 9)
        return u.local.sum()

    if os.environ["DPM_LAUNCH"] == "1":
        pathlib.Path("relaunched").touch()
        wait_for(pathlib.Path("locked").exists)
    print(dpm.run(count, checkpoint="saved", checkpoint_every=2))
"""


def test_a_relaunch_waits_for_the_lock_of_the_dead(launcher):
    job = launcher.start([*DPM, "run", "--recover", launcher.write(DIES)])
    wait_for((launcher.folder / "relaunched").exists)
    with contextlib.ExitStack() as held:
        held.enter_context(loading.claim(launcher.folder / "saved"))
        (launcher.folder / "locked").touch()
        assert any("for the file system to free" in line for line in job.stderr)
    assert launcher.finish(job).stdout == "16.0\n"


def test_no_name_is_looked_up_before_it_exists(launcher):
    """NFS would remember for a minute that it was missing."""
    script = """
        import os, time, dpm, file_calls
        from mpi4py import MPI
        from support import wait_for

        def note(call, path):
            if call == "open" and "written-" in path:
                print("found" if os.path.exists(path) else "missing")
            elif call == "create" and MPI.COMM_WORLD.rank == 1:
                wait_for(lambda: "written-0.json" in os.listdir(os.path.dirname(path)))
                time.sleep(0.1)  # in which rank 0 looks for the receipt

        def count(world):
            world.array("u", 5_000_000)
            for step in world.steps(3):
                if step == 2:
                    wait_for(lambda: "dpm-000001" in os.listdir("saved"))

        file_calls.follow(note)
        dpm.run(count, checkpoint="saved", checkpoint_every=2)
    """
    assert set(launcher.python(script).stdout.split()) == {"found"}
    assert os.listdir(launcher.folder / "saved") == ["dpm-000001"]
