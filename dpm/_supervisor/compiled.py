"""What ``dpm run`` does for a compiled program that calls dpm_start."""

import mmap
import os
from typing import Any

from dpm._base import entry_points
from dpm._base.connections import Address
from dpm._link.messages import Terms
from dpm._supervisor import linkage

_ELF = b"\x7fELF"
_MARKS = b"\0dpm_start\0", b"\0dpm_fortran_start\0", b"dpm_start was called twice"


def is_compiled(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return file.read(len(_ELF)) == _ELF


def _has_mark(path: str) -> bool:
    """The call shows as a symbol if libdpm is shared, and by a message of its own if it is not."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
        return any(content.find(mark) >= 0 for mark in _MARKS)


def require_ported(path: str) -> None:
    if not os.access(path, os.X_OK):
        raise ValueError(f"{path} is a compiled program, but is not executable")
    linkage.require_same_mpi(path)
    libraries = (it for it in linkage.list_libraries(path) if "/libdpm." not in it)
    if not (_has_mark(path) or any(map(_has_mark, libraries))):
        raise ValueError(
            f"{path} does not call dpm_start, so dpm cannot move its data. Port it "
            "(docs/compiled.md), or if it has restart files give --restart-file or --app "
            f"(docs/applications.md). Otherwise start it with `mpiexec -n N {path}`"
        )


def describe(terms: Terms, relaunches: int | None) -> dict[str, Any]:
    """Return what csrc/program/options.c needs beside the options of a script."""
    address = Address(*terms.address)
    return {
        "connector": entry_points.python_command("dpm._supervisor.connector"),
        "key": address.key,
        "has_tcp": bool(address.tcp),
        "has_folder": bool(terms.folder),
        "is_successor": terms.is_successor,
        "room": terms.room,
        "may_queue": terms.may_queue,
        "recovers": relaunches is not None,
    }
