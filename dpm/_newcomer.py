"""The life of a spawned process.

It initialises MPI before it imports anything of the user's, so that it can report a failure
and leave the job intact. This module therefore imports no third-party package at the top.
"""

import atexit
import contextlib
import os
import pickle
import sys
import traceback
from typing import Any

from . import _core, _mpi
from ._errors import printable

# These tell a process who it is and where its launcher listens.
_OWN_VARIABLES = ("OMPI_", "OPAL_", "ORTE_", "PMI_", "PMIX_", "PRTE_", "HYDRA_", "DPM_CHOSEN_")
_PROBLEM_BYTES = 7000  # the end of a traceback; the core's messages hold 8 KiB


def describe_surroundings(problem: str | None) -> bytes:
    environment = {k: v for k, v in os.environ.items() if not k.startswith(_OWN_VARIABLES)}
    directory = None
    with contextlib.suppress(OSError):  # the core refuses a spawn without one
        directory = os.getcwd()
    main_file = getattr(sys.modules["__main__"], "__file__", None)
    return pickle.dumps((problem, directory, sys.path, sys.argv, environment, main_file))


def _adopt(surroundings: bytearray) -> str | None:
    problem, directory, sys.path[:], sys.argv[:], environment, main_file = pickle.loads(
        surroundings
    )
    for name in list(os.environ):
        if name not in environment and not name.startswith(_OWN_VARIABLES):
            del os.environ[name]
    os.environ.update(environment)
    if directory is not None:
        os.chdir(directory)
    if main_file is not None:
        sys.modules["__main__"].__file__ = main_file
    return problem  # type: ignore[no-any-return]


def _prepare(job: _core.Job, pickled: bytearray, buffers: list[bytearray]) -> Any:
    mpi = _mpi.load()
    for comm in (mpi.COMM_WORLD, mpi.COMM_SELF):
        comm.Set_errhandler(mpi.ERRORS_RETURN)
    kind, program, main_names = pickle.loads(pickled, buffers=buffers)
    # So that instances of the script's classes pickle here as they do on the owner.
    vars(sys.modules["__main__"]).update(main_names)
    return kind(job, program)


def main() -> None:
    _mpi.check_build()
    _core.initialize()
    atexit.register(_core.finalize)
    job = _core.arrive()
    participant = problem = None
    if greeting := job.take_greeting():
        try:
            problem = _adopt(greeting[0])
            participant = None if problem else _prepare(job, greeting[1], greeting[2:])
        except BaseException:
            problem = traceback.format_exc()
    del greeting
    tail = printable(problem or "").encode()[-_PROBLEM_BYTES:].decode(errors="ignore")
    job.enter(tail.rstrip() or None)
    if participant:
        for text in participant.take_part().warnings:
            print(f"dpm: {text}", file=sys.stderr)
    job.close()
