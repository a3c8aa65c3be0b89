"""What tests of both kinds share. Newcomers import this too, so it stays light."""

import contextlib
import functools
import os
import re
import sys
import time
from pathlib import Path

from dpm import _core
from dpm._base import mpi_library

ROOT = Path(__file__).resolve().parent.parent
DPM = [sys.executable, "-m", "dpm"]
MPICC = os.environ.get("MPICC", "mpicc")
MPIEXEC = os.environ.get("MPIEXEC", "mpiexec")
MPI_LIBRARY = Path(_core.library()[0]).resolve()
IS_MPICH = not _core.library()[2]
IS_INTEL_MPI = mpi_library.is_for_intel_mpi()  # which counts as MPICH too
EXITS_EARLY = not IS_MPICH  # otherwise every leaver parks until the job ends


def needs(has_it, ability):
    import pytest

    return pytest.mark.skipif(not has_it, reason=f"this MPI lacks {ability}")


def needs_early_exit(test):
    return needs(EXITS_EARLY, "the early exit of one process")(test)


def needs_to_outlive_a_lost_spawn(test):
    return needs(not IS_MPICH, "a way out of a spawn whose child never reaches MPI_Init")(test)


def needs_open_mpis_settings(test):
    return needs(not IS_MPICH, "Open MPI's MCA settings")(test)


def only_on_mpich(test):
    return needs(IS_MPICH, "this trap of MPICH's")(test)


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def all_gone(pids, within=10):
    deadline = time.monotonic() + within
    while any(map(is_alive, pids)) and time.monotonic() < deadline:
        time.sleep(0.01)
    return not any(map(is_alive, pids))


def have_left(pids):
    """Whether spawned leavers have exited or, where they cannot, are still there."""
    return all_gone(pids) if EXITS_EARLY else all(map(is_alive, pids))


def without_banner(output):
    """Hydra reports a process's death on standard output."""
    banner = r"\n=+\n=   BAD TERMINATION .*\n(=   .*\n)+=+\n"
    advice = r"YOUR APPLICATION TERMINATED .*\nThis typically .*\nPlease see the FAQ .*\n"
    return re.sub(f"{banner}|{advice}", "", output)


def wait_for(condition, within=30):
    deadline = time.monotonic() + within
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {within} s in vain"
        time.sleep(0.01)
    return value


def processes_with(part, text):
    """The live processes whose /proc/PID/<part> contains the text."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if text.encode() in (folder / part).read_bytes() and is_alive(folder.name):
                found.append(int(folder.name))
    return found


def children_of(parents):
    return {pid for parent in parents for pid in processes_with("status", f"PPid:\t{parent}\n")}


def descendants_of_launcher(running):
    """A spawned program is the child of a shell, which is the launcher's."""
    if IS_MPICH:  # which has a proxy in between, for each launch and spawn
        launcher = Path(f"/proc/{os.getppid()}/stat").read_text().rpartition(")")[2].split()[1]
        parents = children_of([launcher])
    else:
        parents = [os.getppid()]
    found = set()
    for pid in children_of(children_of(parents)):
        with contextlib.suppress(OSError):
            command = Path(f"/proc/{pid}/cmdline").read_bytes()
            # The shell's own forks, such as the one that watches the owner, name the program too.
            if running.encode() in command and not command.startswith(b"/bin/sh"):
                found.add(pid)
    return found


def count_communicators():
    """Open MPI numbers communicators densely, and a free number is an invalid one."""
    from mpi4py import MPI

    if IS_MPICH:  # which has a fixed stock of contexts, so count those that are left
        copies = []
        with contextlib.suppress(MPI.Exception):
            while True:
                copies.append(MPI.COMM_SELF.Dup())
        for copy in copies:
            copy.Free()
        return -len(copies)
    count = 0
    for number in range(256):
        with contextlib.suppress(MPI.Exception):
            count += bool(MPI.Comm.f2py(number))
    return count


def together(strategy, examples=30):
    """Hypothesis for a collective test: rank 0 draws and shrinks, and all ranks run."""
    from hypothesis import given, settings
    from mpi4py import MPI

    comm = MPI.COMM_WORLD

    def decorate(test):
        def attempt(example):
            error = None
            try:
                test(example)
            except Exception as raised:
                error = raised
            errors = comm.allgather(error and repr(error))
            return error or (AssertionError(errors) if any(errors) else None)

        @settings(max_examples=examples)
        @given(strategy)
        def lead(example):
            if error := attempt(comm.bcast([example])[0]):
                raise error

        def run():
            if comm.rank > 0:
                while drawn := comm.bcast(None):
                    attempt(drawn[0])
                return
            try:
                lead()
            finally:
                comm.bcast(None)

        functools.update_wrapper(run, test)
        del run.__wrapped__
        return run

    return decorate


def on_first(act):
    """Have rank 0 act once all have come, and give all the result."""
    from mpi4py import MPI

    MPI.COMM_WORLD.Barrier()
    return MPI.COMM_WORLD.bcast(act() if MPI.COMM_WORLD.rank == 0 else None)
