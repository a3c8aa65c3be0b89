"""What a process imports before it enters the function, and imports that are collective."""

import sys
from pathlib import Path

import pytest
from support import wait_for

# A package in site-packages is a library. Each module of this one leaves a mark as it is imported.
MARK = """
    import os
    open(f"{__name__}-{os.getpid()}", "w").close()
    LEVEL = os.environ.get("LEVEL")
"""
PACKAGE = """
    def use(name):
        import importlib
        return importlib.import_module(name)
"""
PRELUDE = """
    import glob, os, sys, threading, time, dpm, lazy

    def has_marks(world, pattern, count):
        time.sleep(0.005)
        return world.comm.allreduce(len(glob.glob(pattern)), min) >= count
"""


@pytest.fixture
def run(launcher):
    def write(name, text):
        launcher.write(text, f"site-packages/lazy/{name}.py")

    write("__init__", PACKAGE)
    write("heavy", MARK + "    import time; time.sleep(0.02)\n    from lazy import part\n")
    write("part", MARK)
    write("talker", MARK + "    from mpi4py import MPI\n")
    write("joint", "from mpi4py import MPI\nCOUNT = MPI.COMM_WORLD.allreduce(1)\n")
    launcher.write(MARK, "own.py")

    def run(source):
        return launcher.python(PRELUDE + source, env=run.env)

    run.write, run.env = write, {"PYTHONPATH": str(launcher.folder / "site-packages")}
    return run


def test_parked_and_spawned_processes_repeat_a_librarys_imports(run):
    source = """
    def fn(world):
        was_warm = "lazy.heavy" in sys.modules
        lazy.use("lazy.heavy")
        for step in world.steps(4000):
            if world.size == 3:
                return world.comm.gather(was_warm)
            if has_marks(world, "lazy.part-*", 2):
                world.resize(3)

    if warm := dpm.run(fn, size=1):
        print(warm)
    """
    assert run(source).stdout == "[True, True, True]\n"


def test_nothing_of_the_users_and_nothing_of_mpi_runs_early(run, launcher):
    source = """
    def fn(world):
        os.environ["LEVEL"] = "set"
        lazy.use("lazy.configured")
        del os.environ["LEVEL"]
        import own
        lazy.use("lazy.heavy"), lazy.use(sys.argv[1]), lazy.use("lazy.last")
        for step in world.steps(4000):
            if has_marks(world, "lazy.part-*", 2):
                break
        for step in world.steps(40, name="more"):
            time.sleep(0.005)

    dpm.run(fn, size=1)
    """
    run.write("configured", MARK), run.write("last", MARK)
    run.write("plugins", MARK + "    import other\n"), launcher.write(MARK, "other.py")
    for risky in "lazy.talker", "lazy.plugins":
        run(source.replace("sys.argv[1]", repr(risky)))
        marks = [*launcher.folder.glob("*-[0-9]*")]
        names = [path.name.partition("-")[0] for path in marks]
        assert {it for it in names if names.count(it) > 1} == {"lazy.heavy", "lazy.part"}
        assert {"lazy.configured", "own", risky, "lazy.last"} < {*names}
        for path in marks:
            path.unlink()


def test_a_process_obeys_orders_while_it_imports(run):
    """The import in the parked process lasts until a spawn, which needs it, has been admitted."""
    endless = """
        import importlib.util, os, time
        time.sleep(0.02)
        from lazy import part
        deadline = time.monotonic() + 30
        while os.environ.get("SPARE") == str(os.getpid()) and not os.path.exists("admitted"):
            importlib.util.find_spec("lazy.absent")
            assert time.monotonic() < deadline or os._exit(1)
    """
    source = """
    from mpi4py import MPI

    def fn(world):
        lazy.use("lazy.slow")
        for step in world.steps(4000):
            if world.size == 3:
                return world.comm.allreduce(1)
            if has_marks(world, "lazy.part-*", 2):
                world.resize(3)
                open("admitted", "w").close()

    if MPI.COMM_WORLD.rank:
        os.environ["SPARE"] = str(os.getpid())
    if count := dpm.run(fn, size=1):
        print(count)
    """
    run.write("slow", endless)
    assert run(source).stdout == "3\n"


def test_a_leading_import_may_be_collective(run):
    source = """
    def fn(world):
        import math
        from lazy import joint
        list(world.steps(4))
        return world.comm.gather(joint.COUNT)

    if counts := dpm.run(fn, size=1, schedule={1: 2, 2: 5}):
        print(counts)
    """
    assert run(source).stdout == "[2, 2, 3, 3, 3]\n"


def test_a_later_one_that_waits_for_a_parked_process_names_the_remedy(run, launcher):
    source = """
    def fn(world):
        world.comm.Barrier()
        from lazy import joint

    def join_late():
        while not os.path.exists("told"):
            time.sleep(0.01)
        from lazy import joint

    from mpi4py import MPI
    if MPI.COMM_WORLD.rank:
        threading.Thread(target=join_late).start()
    dpm.run(fn, size=1)
    """
    with open(launcher.folder / "errors", "w+") as errors:
        path = launcher.write(PRELUDE + source)
        job = launcher.start([sys.executable, path], n=2, env=run.env, stderr=errors)
        wait_for(lambda: "initializer=" in Path(errors.name).read_text())
        (launcher.folder / "told").touch()
        launcher.finish(job)
    assert "rank 0 has been importing lazy.joint for 3 s" in Path(errors.name).read_text()
