"""What tests of both kinds share. Newcomers import this too, so it stays light."""

import contextlib
import functools
import os
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DPM = [sys.executable, "-m", "dpm"]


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


def descendants_of_launcher(running):
    """A spawned program is the child of a shell, which is the launcher's."""
    shells = processes_with("status", f"PPid:\t{os.getppid()}\n")
    programs = {pid for shell in shells for pid in processes_with("status", f"PPid:\t{shell}\n")}
    return programs & set(processes_with("cmdline", running))


def count_communicators():
    """Open MPI numbers communicators densely, and a free number is an invalid one."""
    from mpi4py import MPI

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
