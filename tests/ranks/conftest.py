"""These tests run on every rank of `mpiexec -n N pytest -p dpm.pytest_plugin`."""

import shutil
import tempfile
from pathlib import Path

import dpm  # noqa: F401 (it must choose MPI's settings first)
import pytest
from mpi4py import MPI
from support import descendants_of_launcher, on_first

WORLD = MPI.COMM_WORLD


@pytest.fixture(autouse=True)
def deadline(request):
    """The plugin keeps it."""
    assert request.config.pluginmanager.has_plugin("dpm.pytest_plugin"), "use -p dpm.pytest_plugin"


@pytest.fixture(autouse=True)
def no_process_is_left():
    yield
    WORLD.Barrier()
    assert not descendants_of_launcher(running="dpm._newcomers.newcomer")
    WORLD.Barrier()


@pytest.fixture
def folder():
    path = Path(on_first(tempfile.mkdtemp))
    yield path
    on_first(lambda: shutil.rmtree(path))
