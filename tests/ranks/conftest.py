"""These tests run on every rank of `mpiexec -n N pytest`."""

import os
import sys

import dpm  # noqa: F401 (it must choose MPI's settings first)
import pytest
from mpi4py import MPI
from support import descendants_of_launcher

WORLD = MPI.COMM_WORLD


@pytest.hookimpl(trylast=True)
def pytest_configure(config):
    if WORLD.rank > 0:
        config.pluginmanager.getplugin("terminalreporter")._tw._file = open(os.devnull, "w")  # noqa: SIM115


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """The other ranks would wait for one that failed, so its report ends the run."""
    report = yield
    if report.failed and WORLD.size > 1:
        with item.config.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled():
            text = f"\nFAILED on rank {WORLD.rank}: {item.nodeid}\n{report.longreprtext}"
            print(text, report.capstderr, sep="\n", file=sys.stderr, flush=True)
        WORLD.Abort(1)
    return report


@pytest.fixture(autouse=True)
def no_process_is_left():
    yield
    WORLD.Barrier()
    assert not descendants_of_launcher(running="dpm._newcomer")
    WORLD.Barrier()
