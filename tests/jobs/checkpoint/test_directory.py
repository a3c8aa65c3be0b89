"""A checkpoint directory that fails, is removed, or is shared with another job."""

import os
import shutil
import sys

import pytest
from support import wait_for


def test_a_failed_save_is_reported_whatever_the_warning_filters(launcher):
    script = """
        import pathlib, shutil, warnings, dpm

        warnings.simplefilter("ignore")

        def work(world):
            for step in world.steps(3):
                if step == 0 and world.rank == 0:
                    shutil.rmtree("saved")
                    pathlib.Path("saved").touch()

        dpm.run(work, checkpoint="saved", checkpoint_every=1)
    """
    said = launcher.python(script).stderr
    assert [said.count(f"checkpoint of step {step} was not written") for step in (1, 2)] == [1, 1]


@pytest.mark.parametrize("length", [10, 5_000_000])
def test_a_removed_directory_is_made_again_with_its_lock(launcher, length):
    script = f"""
        import fcntl, os, shutil, dpm, pytest

        def work(world):
            u = world.array("u", {length})
            for step in world.steps(8):
                u.local += 1
                if step == 1 and world.rank == 0:
                    shutil.rmtree("saved")
                if step >= 2 and world.rank == 0:
                    with open("saved/dpm.lock", "r+") as file, pytest.raises(BlockingIOError):
                        fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return world.comm.allreduce(u.local.sum())

        for _ in range(2):
            options = dict(checkpoint="saved", checkpoint_every=2, schedule={{3: 1, 5: 2}})
            assert dpm.run(work, result="all", **options) == 8 * {length}
    """
    said = launcher.python(script).stderr
    assert said.count("has been made again") == 1 and "dpm-000003, at step 6" in said
    assert sorted(os.listdir(launcher.folder / "saved")) == ["dpm-000002", "dpm-000003"]


# It waits in each step until the test lets it go on, and saves as the next one begins.
STEPPED = """
    import pathlib, sys, dpm
    from support import wait_for

    def work(world, rate):
        u, name = world.array("u", 4), world.context
        for step in world.steps(4):
            u.local += rate
            pathlib.Path(f"{name}-at-{step}").touch()
            wait_for(pathlib.Path(f"{name}-may-end-{step}").exists)
        return world.comm.allreduce(u.local.sum())

    options = dict(context=sys.argv[1], checkpoint="saved", checkpoint_every=1)
    if total := dpm.run(work, int(sys.argv[2]), **options):
        print(total)
"""


class SteppedJob:
    """A job whose lock no other job sees, as on a file system that keeps locks within a node."""

    def __init__(self, launcher, name, rate, first_step=0):
        self._folder, self._name, self._step = launcher.folder, name, first_step
        node = launcher.folder / f"{name}.lock"
        (launcher.folder / "saved").mkdir(exist_ok=True)
        (launcher.folder / "saved/dpm.lock").unlink(missing_ok=True)
        (launcher.folder / "saved/dpm.lock").symlink_to(node)
        script = launcher.write(STEPPED, f"{name}.py")
        self._process = launcher.start([sys.executable, script, name, rate], 2)
        self._await_step()

    def _await_step(self):
        wait_for((self._folder / f"{self._name}-at-{self._step}").exists)

    def save(self):
        (self._folder / f"{self._name}-may-end-{self._step}").touch()
        self._step += 1
        self._await_step()

    def finish(self):
        for step in range(4):
            (self._folder / f"{self._name}-may-end-{step}").touch()
        return self._process.communicate(timeout=100)


def assert_is_refused_without_harm(job, root):
    def contents():
        return {path: path.is_dir() or path.read_bytes() for path in root.glob("dpm-*/**/*")}

    before, names = contents(), sorted(root.glob("dpm-*"))
    printed, said = job.finish()
    assert not printed and "UsageError: another job is keeping its checkpoints" in said
    assert before and contents() == before and sorted(root.glob("dpm-*")) == names


def test_of_two_jobs_that_start_together_the_first_to_save_goes_on(launcher):
    first, second = SteppedJob(launcher, "first", 1), SteppedJob(launcher, "second", 2)
    first.save()
    assert_is_refused_without_harm(second, launcher.folder / "saved")
    assert first.finish() == ("16.0\n", "")


@pytest.mark.parametrize("winner", [0, 1])
def test_a_job_that_resumes_from_a_running_one_does_not_save_beside_it(launcher, winner):
    jobs = [SteppedJob(launcher, "first", 1)]
    jobs[0].save()
    jobs.append(SteppedJob(launcher, "second", 1, first_step=1))
    jobs[winner].save()
    assert_is_refused_without_harm(jobs[1 - winner], launcher.folder / "saved")
    assert jobs[winner].finish()[0] == "16.0\n"


def test_a_job_leaves_alone_the_one_that_has_started_afresh_in_its_directory(launcher):
    old = SteppedJob(launcher, "old", 1)
    old.save()
    shutil.rmtree(launcher.folder / "saved")
    new = SteppedJob(launcher, "new", 2)
    new.save()
    assert_is_refused_without_harm(old, launcher.folder / "saved")
    assert new.finish() == ("32.0\n", "")


def test_another_jobs_draft_is_not_taken_for_a_leftover(launcher):
    job = SteppedJob(launcher, "job", 1)
    for name in ("writer-0123abcd", "values.pickle"):
        launcher.write("", f"saved/dpm-000001.partial/{name}")
    assert_is_refused_without_harm(job, launcher.folder / "saved")


def test_a_file_system_without_locks_will_do(launcher, with_file_calls):
    script = """
        import errno, dpm, file_calls
        from mixture import answer, mixture

        def refuse(call, path):
            if call == "lock":
                print("refused")
                raise OSError(errno.ENOLCK, "")

        file_calls.follow(refuse)
        assert dpm.run(mixture, 10, checkpoint="saved", checkpoint_every=4) == answer(10)
    """
    assert "refused" in launcher.python(script, n=1).stdout
    assert sorted(os.listdir(launcher.folder / "saved")) == ["dpm-000001", "dpm-000002"]


def test_a_save_behind_the_steps_leaves_the_warning_filters_alone(launcher, with_file_calls):
    script = """
        import warnings, dpm, file_calls
        import numpy as np

        def check(call, path):
            seen.add(warnings.filters is filters and warnings.filters == before)

        def work(world):
            world.array("u", 5_000_000, np.dtype(float, metadata={"unit": "m"}))
            file_calls.follow(check)
            list(world.steps(3))

        warnings.simplefilter("error", UserWarning)
        seen, filters, before = set(), warnings.filters, warnings.filters[:]
        dpm.run(work, checkpoint="saved", checkpoint_every=2)
        assert seen == {True}
    """
    assert launcher.python(script, n=1).stderr == ""
    assert os.listdir(launcher.folder / "saved") == ["dpm-000001"]
