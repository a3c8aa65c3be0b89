"""The shared libraries that a compiled program loads, and whether its MPI is the launcher's."""

import functools
import os
import re
import shutil
import subprocess
from pathlib import Path

from dpm import _core

_MPI = re.compile(r"lib(mpi|mpich|mpi_abi|mpi_cray|mpi_ibm|mpi_(gnu|intel|nvidia)\w*)\.so[.\d]*")


@functools.cache
def _resolve(path: str) -> dict[str, str]:
    """Return each library's path by its name. That is empty if the loader does not find it."""
    if not shutil.which("ldd"):
        return {}
    listed = subprocess.run(
        ["ldd", os.path.abspath(path)], capture_output=True, errors="surrogateescape"
    )
    rows = (line.strip().partition(" => ") for line in listed.stdout.splitlines())
    return {name: place.rpartition(" (")[0] for name, arrow, place in rows if arrow}


def list_libraries(path: str) -> list[str]:
    """Return the paths of all that it loads as it starts. A script has none."""
    return [place for place in _resolve(path).values() if place]


def _is_launchers(name: str, place: str, own: Path) -> bool:
    if not place:  # a launcher adds its own libraries to the search path
        return own.name.startswith(name)
    library = Path(place).resolve()
    if chosen := shutil.which(os.environ.get("DPM_MPIEXEC", "")):
        launchers_home = Path(chosen).resolve().parents[1]
        if library.parent in (launchers_home / "lib", launchers_home / "lib64"):
            return True
    return library.name == own.name  # which has the release in it, so a second copy passes


def require_same_mpi(path: str) -> None:
    """Under another MPI's launcher, each process would take itself for the whole job."""
    own = Path(_core.library()[0]).resolve()
    for name, place in _resolve(path).items():
        if _MPI.fullmatch(name) and not _is_launchers(name, place, own):
            raise ValueError(
                f"{path} is linked to {os.path.realpath(place) if place else name}, but dpm "
                f"launches with the MPI of {own}. Build the program with that MPI, or install dpm "
                "with the program's: MPICC=/path/to/its/mpicc pip install ..."
            )
