"""An example builds against the installed package, outside the checkout, in each usual way."""

import importlib.metadata
import os
import shlex
import shutil
import subprocess

import pytest
from support import MPI_LIBRARY, MPICC, ROOT

VERSION = importlib.metadata.version("dpm-mpi")


def output_of(*words, **env):
    return subprocess.check_output(words, text=True, env=os.environ | env, timeout=100).strip()


def needs_program(name):
    return pytest.mark.skipif(not shutil.which(name), reason=f"{name} is not installed")


@pytest.fixture
def source(launcher):
    major, minor, patch = map(int, VERSION.split("."))
    check = f'_Static_assert(DPM_VERSION == {major * 10000 + minor * 100 + patch}, "version");'
    return launcher.write((ROOT / "examples/diffusion.c").read_text() + check, "diffusion.c")


def check(launcher, program, is_shared):
    assert ("libdpm.so" in output_of("readelf", "--dynamic", program)) == is_shared
    assert launcher.run([program], n=1).stdout.startswith("2 members after 2 changes")


def test_with_dpm_config(launcher, source):
    flags = shlex.split(launcher.dpm("config", "--cflags", "--libs"))
    check(launcher, launcher.compile(source, *flags), is_shared=False)


@needs_program("pkg-config")
def test_with_pkg_config(launcher, source):
    path = {"PKG_CONFIG_PATH": launcher.dpm("config", "--prefix").strip() + "/lib/pkgconfig"}
    flags = shlex.split(output_of("pkg-config", "--cflags", "--libs", f"dpm = {VERSION}", **path))
    flags.append(f"-Wl,-rpath,{MPI_LIBRARY.parent}")  # conda-forge's MPICH gives none itself
    check(launcher, launcher.compile(source, *flags), is_shared=True)


@needs_program("cmake")
def test_with_cmake(launcher, source):
    project = f"""
        cmake_minimum_required(VERSION 3.15)
        project(example C)
        find_package(dpm {VERSION} REQUIRED)
        add_executable(shared {source.name})
        target_link_libraries(shared dpm::dpm)
        add_executable(static {source.name})
        target_link_libraries(static dpm::static)
    """
    launcher.write(project, "CMakeLists.txt")
    build, prefix = launcher.folder / "build", launcher.dpm("config", "--prefix").strip()
    options = f"-DCMAKE_PREFIX_PATH={prefix}", f"-DMPI_C_COMPILER={MPICC}"
    output_of("cmake", "-S", launcher.folder, "-B", build, *options)
    output_of("cmake", "--build", build)
    check(launcher, build / "shared", is_shared=True)
    check(launcher, build / "static", is_shared=False)
