"""dpm.run works alike however the script was started."""

import os
import pty
import subprocess
import sys

import pytest
from dpm._base.stderr import say
from dpm._run.progress import Bar
from support import DPM, needs_early_exit, needs_open_mpis_settings

SURROUNDINGS = """
    import dataclasses, os, sys
    import dpm

    print("top level")
    os.chdir("elsewhere")
    sys.path.append(os.path.abspath("../lib"))
    os.environ["SET_LATE"] = "x" * 1000
    del os.environ["REMOVED"]
    import helper

    @dataclasses.dataclass
    class Point:
        x: int

    def fn(world):
        s = world.state(point=Point(1))
        for step in world.steps(2):
            assert s.point == Point(1)
        seen = (
            sys.executable, sys.flags.optimize, os.getcwd(), sys.path, sys.argv, helper.VALUE,
            os.environ["SET_LATE"], "REMOVED" in os.environ, hash("seed"), Point(2), __file__,
        )
        return world.comm.gather(seen)

    if seen := dpm.run(fn, schedule={1: 5}):
        print(len(seen), seen == seen[:1] * 5)
"""


@pytest.mark.parametrize("n", [None, 2])
def test_newcomers_see_what_the_owner_sees(launcher, n):
    launcher.write("VALUE = 5", "lib/helper.py")
    (launcher.folder / "elsewhere").mkdir()
    words = [sys.executable, "-O", launcher.write(SURROUNDINGS), "an argument"]
    done = launcher.run(words, n=n, env={"REMOVED": "1", "PYTHONHASHSEED": "3"})
    assert (done.stdout.count("top level"), done.stderr) == (n or 1, "")
    assert "5 True" in done.stdout


def test_a_function_from_a_module_that_is_not_on_the_path(launcher):
    launcher.write("def fn(world):\n list(world.steps(4))\n return True", "hidden/model.py")
    script = """
        import importlib.util, sys, dpm

        spec = importlib.util.spec_from_file_location("model", "hidden/model.py")
        model = sys.modules["model"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(model)
        dpm.testing.check_elastic(model.fn)
        print(dpm.run(model.fn, size=2))
    """
    assert launcher.python(script, n=None).stdout == "True\n"


@pytest.mark.parametrize("imports", ["dpm, model", "model, dpm"])
def test_newcomers_run_the_code_of_the_launch_though_it_has_been_edited(launcher, imports):
    module = """
        import pathlib

        def rate():
            return 1

        def fn(world):
            u, file = world.array("u", 4, int), pathlib.Path(__file__)
            for step in world.steps(4):
                if step == 0:
                    file.write_text(file.read_text().replace("return 1", "return 100", 1))
                u.local += rate()
            return u.gather()
    """
    launcher.write(module, "model.py")
    script = f"import {imports}\nprint(dpm.run(model.fn, schedule={{2: 2}}))"
    assert launcher.python(script, n=1).stdout == "[4 4 4 4]\n"
    assert "return 100\n" in (launcher.folder / "model.py").read_text()


def test_importing_dpm_does_not_initialise_mpi(launcher):
    script = """
        import sys
        from dpm import *
        assert "mpi4py.MPI" not in sys.modules
        import mpi4py
        mpi4py.rc.initialize = False
        from mpi4py import MPI
        print(MPI.Is_initialized())
    """
    assert launcher.python(script, n=None).stdout == "False\n"


MPI4PY_FIRST = """
    from mpi4py import MPI
    import dpm

    def fn(world):
        for step in world.steps(3):
            if step == 1:
                try:
                    world.grow(1)
                except dpm.SpawnError as error:
                    return error
        return world.size

    print(dpm.run(fn, size=1, schedule={1: MPI.COMM_WORLD.size}) or "")
"""


@needs_open_mpis_settings
def test_mpi4py_imported_first_says_what_to_change(launcher):
    if not launcher.is_isolated:
        pytest.skip("without a network namespace, MPI's default settings would leave loopback")
    done = launcher.python(MPI4PY_FIRST, env=launcher.library_path())
    assert "Put `import dpm` above `from mpi4py import MPI`" in done.stdout


def test_mpi4py_imported_first_works_with_the_setting_that_the_error_names(launcher):
    env = launcher.library_path() | {"OMPI_MCA_btl_tcp_if_include": "lo"}
    assert launcher.python(MPI4PY_FIRST, env=env).stdout.split() == ["3"]


def test_without_thread_support(launcher):
    script = """
        import dpm, mpi4py
        mpi4py.rc.thread_level = "single"

        def fn(world):
            world.resize(3, wait=False)
            for _ in world.steps():
                if world.size == 3:
                    for _ in range(20):  # MPICH changes its method after a few
                        world.comm.Barrier()
                    return world.comm.allreduce(1)

        print(dpm.run(fn) or "")
    """
    assert launcher.python(script).stdout.split() == ["3"]


@pytest.mark.parametrize("n", [None, 2])
def test_progress_is_on_for_a_terminal_only(launcher, n):
    script = launcher.write("import dpm; dpm.run(lambda world: list(world.steps(7)))")
    assert launcher.python(script, n=n).stderr == ""
    screen, terminal = pty.openpty()
    command = launcher.command([sys.executable, script], n)
    subprocess.run(command, env=launcher.environment(), stderr=terminal, check=True, timeout=60)
    os.close(terminal)
    assert b"7/7" in os.read(screen, 1 << 16)
    os.close(screen)


def test_a_message_takes_the_bars_line_rather_than_following_the_bar(capsys):
    bar = Bar()
    bar.open("main", 0, 7, None)
    say("saved")
    bar.close(7, resumes=False)
    assert " \rdpm: saved\n" in capsys.readouterr().err


@pytest.mark.parametrize("flags", [[], ["--recover"]])
def test_every_argument_arrives_as_typed(launcher, flags):
    typed = [
        "--sep",
        ":",
        "1",
        ":",
        "",
        " a  b ",
        '"quoted"',
        "it's",
        "$HOME",
        "`id`",
        "a\nb",
        "\\",
    ]
    typed += ["--mca", "btl", "self", "-np", "3", "--", "-x", "--help", "é", "\udcff", "_", ":"]
    script = """
        import sys, dpm

        if seen := dpm.run(lambda world: world.comm.gather(sys.argv[1:]), size=2):
            print(ascii(seen))
    """
    done = launcher.run([*DPM, "run", *flags, launcher.write(script, "a:b.py"), *typed], n=None)
    assert done.stdout == ascii([typed, typed]) + "\n"


@needs_early_exit
@pytest.mark.parametrize("start", [[sys.executable], [*DPM, "run", "--recover", "-n", 2]])
def test_a_leavers_exit_status_does_not_end_the_job(launcher, start):
    script = """
        import atexit, os, sys, time, dpm
        from support import is_alive

        def fn(world):
            leaver = world.state(pid=world.members[-1].pid).pid
            for step in world.steps(2):
                pass
            while sys.argv[1] == "waits" and is_alive(leaver):
                time.sleep(0.01)
            time.sleep(1.5)  # in which mpiexec would kill this process
            return "finished"

        try:
            print(dpm.run(fn, schedule={1: 1}, leavers="exit"))
        except SystemExit:
            sys.exit(3)
    """
    is_plain = len(start) == 1  # under --recover, the leaver stays until the end
    words = [*start, launcher.write(script), "waits" if is_plain else "-"]
    done = launcher.run(words, n=2 if is_plain else None)
    assert done.stdout == "finished\n"
    assert "exited with status 3 after it had left the job" in done.stderr


def test_the_librarys_own_launcher_comes_before_another_on_the_path(launcher):
    for name in "prte", "orted", "mpiexec":
        launcher.write("#!/bin/sh\nexit 1\n", f"other/{name}").chmod(0o755)
    script = """
        import os, dpm

        print(*dpm.run(lambda world: world.comm.gather(os.popen("echo $PATH").read()), size=2))
    """
    path = f"{launcher.folder}/other:{launcher.environment()['PATH']}"
    assert launcher.python(script, n=None, env={"PATH": path}).stdout.split() == [path, path]
