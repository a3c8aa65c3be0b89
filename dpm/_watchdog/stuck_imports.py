"""Recognising an import in the function that waits for all of MPI.COMM_WORLD."""

import inspect
import linecache
import re
from types import FrameType

from dpm._base import mpi_library
from dpm._world.frames import call_function

_CALL_ON_A_NAME = re.compile(r"([\w.]+)\.\w+\(")


def is_importing(frame: FrameType | None) -> bool:
    """Whether an import has begun since dpm called the function."""
    has_begun = False
    while frame and frame.f_code is not call_function.__code__:
        has_begun |= frame.f_code.co_name == "_find_and_load"
        frame = frame.f_back
    return has_begun and frame is not None


def calls_comm_world(frame: FrameType) -> bool:
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    for name in _CALL_ON_A_NAME.findall(line):
        first, *rest = name.split(".")
        value = frame.f_locals.get(first, frame.f_globals.get(first))
        for attribute in rest:
            value = inspect.getattr_static(value, attribute, None)
        if value is mpi_library.load().COMM_WORLD:
            return True
    return False


def describe(frame: FrameType, rank: int, is_sure: bool) -> str:
    verdict = "ends the job, because an import waits" if is_sure else "has an import that may wait"
    return (
        f"rank {rank} {verdict} for all of MPI.COMM_WORLD, at {frame.f_code.co_filename}:"
        f"{frame.f_lineno}. Not all of those processes enter the function together, so import that "
        "module in an initializer= of dpm.run"
    )
