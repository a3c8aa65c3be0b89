"""Spawns that go wrong, and resizes at awkward moments."""

import shutil
import sys

import pytest
from support import (
    IS_INTEL_MPI,
    IS_MPICH,
    MPIEXEC,
    needs,
    needs_to_outlive_a_lost_spawn,
    only_on_mpich,
)

SPAWNER = """
    import sys, dpm

    with dpm.Job() as job:
        for code in sys.argv[1:] * (job.comm.rank == 0):
            try:
                job.spawn([sys.executable, "-c", f"import ctypes, os, time, dpm; {code}"])
            except dpm.SpawnError as error:
                print(error, flush=True)
        while job.comm.rank > 0 and job.comm.size == 2:
            job.poll()
        if job.comm.rank == 0:
            job.spawn([sys.executable, "-c", "import dpm; dpm.Job().close()"])
            print("size", job.comm.size)
"""
ENDINGS = {
    "os._exit(0)": "exited with status 0",
    "os._exit(1)": "exited with status 1",
    "ctypes.string_at(0)": "died of signal 11",
}


@needs_to_outlive_a_lost_spawn
def test_a_child_that_ends_or_hangs_before_mpi_init_leaves_the_job_intact(launcher):
    script = launcher.write(SPAWNER)
    done = launcher.python(script, *ENDINGS, "time.sleep(100)", env={"DPM_SPAWN_TIMEOUT": "4"})
    expected = [*ENDINGS.values(), "did not initialise MPI within 4 s", "size 3"]
    for words, line in zip(expected, done.stdout.splitlines(), strict=True):
        assert words in line


@only_on_mpich
@pytest.mark.parametrize(
    ("code", "words"), [("os._exit(0)", "exited with status 0"), ("time.sleep(100)", "within 2 s")]
)
@pytest.mark.parametrize("n", [None, 2])
@pytest.mark.slow
def test_a_child_that_never_reaches_mpi_init_ends_the_job_with_the_cause(launcher, n, code, words):
    script, env = launcher.write(SPAWNER), {"DPM_SPAWN_TIMEOUT": "2"}
    said = launcher.python(script, code, n=n, status=None, env=env).stderr
    assert words in said and "That ends the job" in said


def test_arguments_arrive_as_they_were_given(launcher):
    script = r"""
        import sys, dpm

        WORDS = ["", "two\nlines\n", "a\\b\\\\", "it's \"$HOME\" `x`", " é "]
        with dpm.Job() as job:
            if job.comm.size == 1:
                job.spawn([sys.executable, __file__, *WORDS])
            if given := job.comm.gather(sys.argv[1:]):
                print(given == [[], WORDS])
    """
    assert launcher.python(script, n=1).stdout == "True\n"


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_child_that_ends_after_mpi_init_ends_the_job_with_the_cause(launcher, ending):
    """The launcher takes that for a broken job, and nothing can keep it from doing so."""
    code = f"from mpi4py import MPI; {ending}"
    job = launcher.start([sys.executable, launcher.write(SPAWNER), code], 2)
    # Hydra spares the job if it sees the exit before the broken connection.
    is_spared = IS_MPICH and job.wait(100) == 0
    done = launcher.finish(job, status=0 if is_spared else None)
    assert "size 3" in done.stdout or not is_spared
    said = done.stderr
    assert f"{ENDINGS[ending]} before it joined" in said


@needs(not IS_INTEL_MPI, "a way to tell a child that has finalised from one that has died")
def test_a_child_that_finalises_without_joining_leaves_the_job_intact(launcher):
    done = launcher.python(launcher.write(SPAWNER), "from mpi4py import MPI")
    assert "exited with status 0" in done.stdout and "size 3" in done.stdout


GROWER = """
    import os, sys, dpm
    os.environ["ONCE"] = "1"
    {before}

    def fn(world):
        u = world.array("u", 4, init=range)
        for step in world.steps(3):
            try:
                world.resize(3)
            except dpm.SpawnError as error:
                text = str(error)
                break
        return text, world.size, u.gather(), {uses}

    print(*dpm.run(fn) or "")
"""


def test_an_import_that_never_returns_is_shown_and_the_job_goes_on(launcher):
    launcher.write("import os, time\nwhile 'ONCE' in os.environ:\n    time.sleep(1)", "stuck.py")
    script = GROWER.replace("import os, sys,", "import os, stuck,")
    done = launcher.python(
        script.format(before="", uses="stuck.__name__"), env={"DPM_SPAWN_TIMEOUT": "3"}
    )
    assert "not ready within 3 s" in done.stdout and 'stuck.py", line 3' in done.stdout
    assert "2 [0. 1. 2. 3.]" in done.stdout


def test_a_missing_directory_is_refused_and_the_job_goes_on(launcher):
    before = "gone = f'gone{os.getpid()}'; os.mkdir(gone); os.chdir(gone)"
    script = GROWER.format(before=before, uses="").replace(
        "        u = ", "        os.rmdir(os.getcwd())\n        u = "
    )
    out = launcher.python(script).stdout
    assert "cannot spawn from the working directory" in out and "2 [0. 1. 2. 3.]" in out


def test_growing_and_regrowing_with_no_free_slot(launcher):
    script = """
        import dpm

        def fn(world):
            list(world.steps(8))
            return [change.new_size for change in world.history]

        print(dpm.run(fn, schedule={1: 2, 2: 1, 3: 2, 4: 1, 5: 3, 6: 2, 7: 3}))
    """
    flags = ["-hosts"] if IS_MPICH else ["--allow-run-as-root", "--host"]
    exact = [shutil.which(MPIEXEC), *flags, "localhost" if IS_INTEL_MPI else "localhost:1", "-n", 1]
    done = launcher.run([*exact, sys.executable, launcher.write(script)], n=None)
    assert done.stdout == "[2, 1, 2, 1, 3, 2, 3]\n"
