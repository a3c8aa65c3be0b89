"""CPython's own tests of ProcessPoolExecutor, from the Python installation, on dpm.Executor."""

import atexit
import concurrent.futures as cf
import importlib
import os
import pkgutil
import sys
import sysconfig
import tempfile
import unittest
from multiprocessing import resource_tracker
from pathlib import Path

import pytest
from cpython.adapter import ProcessPoolExecutor
from support import ROOT

REASONS = {
    "it reads private parts of ProcessPoolExecutor that have no counterpart": """
        del_shutdown shutdown_no_wait max_tasks_per_child_defaults_to_spawn_context traceback
        shutdown_deadlock_pickle gh105829_should_not_deadlock_if_wakeup_pipe_full
        python_finalization_error""",
    "it expects workers to start on demand": """
        idle_process_reuse_multiple idle_process_reuse_one processes_terminate""",
    "it expects the whole pool to break, and dpm fails only that task": """
        crash_at_task_unpickle crash_during_result_pickle_on_worker error_at_task_unpickle
        crash_during_func_exec_on_worker error_during_result_unpickle_in_result_handler
        exit_at_task_unpickle exit_during_result_unpickle_in_result_handler shutdown_deadlock
        killed_child crash_big_data""",
    "it expects CPython's own words in an error": "max_workers_negative",
    "it passes a multiprocessing.Queue, which only multiprocessing's children can have": """
        FailingInitializerTest.test_initializer""",
}
NOT_APPLICABLE = {name: reason for reason, names in REASONS.items() for name in names.split()}
PATCH = """import concurrent.futures as cf
def look_up(name, own=cf.__getattr__):
    if name == "ProcessPoolExecutor":
        return __import__("cpython.adapter").adapter.ProcessPoolExecutor
    return own(name)
cf.__getattr__ = look_up
"""


def link_to_suite():
    """Return a folder for sys.path. Debian's suite serves a Python that was built without one."""
    for home in sysconfig.get_path("stdlib"), "/usr/lib/python{}.{}".format(*sys.version_info):
        if any(Path(home).glob("test/test_concurrent_futures*")):
            folder = tempfile.TemporaryDirectory()
            atexit.register(folder.cleanup)
            Path(folder.name, "test").symlink_to(Path(home, "test"))
            return folder.name
    pytest.fail("this Python lacks its tests: install libpython3.X-testsuite", pytrace=False)


def list_classes():
    suite = importlib.import_module("test.test_concurrent_futures")
    parts = pkgutil.iter_modules(getattr(suite, "__path__", []), f"{suite.__name__}.")
    for module in suite, *(importlib.import_module(it.name) for it in parts):
        for name, kind in vars(module).items():
            is_test = isinstance(kind, type) and issubclass(kind, unittest.TestCase)
            if is_test and name.startswith("ProcessPoolSpawn"):
                yield kind


sys.path.insert(0, SUITE := link_to_suite())
CASES = {
    f"{kind.__name__.removeprefix('ProcessPoolSpawn')}.{name}": (kind, name)
    for kind in list_classes()
    for name in unittest.defaultTestLoader.getTestCaseNames(kind)
}


@pytest.mark.parametrize("case", CASES)
def test_it_passes(here, monkeypatch, case):
    kind, name = CASES[case]
    if reason := NOT_APPLICABLE.get(name.removeprefix("test_")) or NOT_APPLICABLE.get(case):
        pytest.skip(reason)
    monkeypatch.setattr(kind, "executor_type", ProcessPoolExecutor)
    monkeypatch.setattr(cf, "ProcessPoolExecutor", ProcessPoolExecutor)
    path = os.pathsep.join([SUITE, str(ROOT / "tests")])
    if run := getattr(module := sys.modules[kind.__module__], "assert_python_ok", None):
        monkeypatch.setattr(
            module, "assert_python_ok", lambda flag, code: run(flag, PATCH + code, PYTHONPATH=path)
        )
    kind(name).run(result := unittest.TestResult())
    resource_tracker._resource_tracker._stop()  # which a test's own Manager has started
    for _, reason in result.skipped:
        pytest.skip(f"CPython skips it: {reason}")
    assert result.wasSuccessful(), "".join(text for _, text in result.errors + result.failures)
