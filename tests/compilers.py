"""Building programs against the installed package, as a user would."""

import functools
import os
import shlex
import subprocess
from pathlib import Path

from support import DPM, MPICC

STRICT = ["-O2", "-Wall", "-Wextra", "-Werror"]
LANGUAGES = {
    ".c": ("mpicc", "-std=gnu11", "-Wpedantic"),
    ".cpp": ("mpicxx", "-std=c++11", "-Wpedantic", "-DOMPI_SKIP_MPICXX"),
    ".f90": ("mpifort", "-std=f2018"),
    ".F90": ("mpifort", "-Wno-unused-parameter", "-Wno-compare-reals"),  # which mpif.h needs
}
# conda-forge's wrappers would look for conda's own compilers.
COMPILERS = {"OMPI_CXX": "g++", "MPICH_CXX": "g++", "OMPI_FC": "gfortran", "MPICH_FC": "gfortran"}
# Only conda's gfortran reads the modules of its MPICH, and scripts/with-env puts that on PATH.


@functools.cache
def config(*flags):
    return shlex.split(subprocess.check_output([*DPM, "config", *flags], text=True, cwd="/"))


def wrapper(name):
    return str(Path(MPICC).with_name(name))


def compile_in(folder, suffix, *words):
    name, *flags = LANGUAGES[suffix]
    command = [wrapper(name), *STRICT, *flags, *words]
    subprocess.run(command, cwd=folder, env=os.environ | COMPILERS, check=True, timeout=100)


def build(folder, source, *flags, name=None):
    program, extra = folder / (name or source.stem), config("--cflags")
    if source.suffix.lower() == ".f90":
        if not (folder / "dpm.o").exists():
            compile_in(folder, ".f90", "-c", *config("--fortran"))
        extra = ["dpm.o"]
    compile_in(folder, source.suffix, *flags, source, *extra, *config("--libs"), "-o", program)
    return program
