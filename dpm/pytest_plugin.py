"""A pytest plugin for suites that run under ``mpiexec -n N pytest -p dpm.pytest_plugin``.

Rank 0 alone shows progress. A test that fails on any rank is a failed test, whose report has each
different traceback once. If it hangs, or leaves other ranks stuck, the run ends with one report
that says where each rank was.
"""

import faulthandler
import math
import os
import sys
import threading
import time
import traceback
from collections.abc import Generator
from pathlib import Path
from typing import Any, NamedTuple

import pytest
from _pytest.runner import runtestprotocol
from dpm import _core
from dpm._base import mpi_library, time_limits
from dpm._supervisor.formatting import spell_ranks

__all__: list[str] = []

_LOOK_SECONDS = 0.1
_SETTLE_SECONDS = 1.0  # for other ranks to fail alike, or to finish the test
_ANSWER_SECONDS = 3.0  # for a rank to say where it is
_NEWS, _QUESTION, _ANSWER, _FAILURE = range(4)  # tags
_FRAMES_SHOWN = 6
_OWN_FRAMES = (f"{os.sep}_pytest{os.sep}", f"{os.sep}pluggy{os.sep}", "<frozen ", __file__)


def _whereabouts() -> str:
    stack = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
    frames = [f for f in stack if not any(own in f.filename for own in _OWN_FRAMES)]
    return "".join(traceback.format_list(frames[-_FRAMES_SHOWN:])).rstrip()


class _State(NamedTuple):
    verdict: str  # in capitals if something is wrong there
    details: str = ""
    captured: str = ""
    cause: str = ""  # in one line


def _describe(states: dict[int, _State]) -> str:
    groups: dict[tuple[str, str], list[int]] = {}
    for rank, state in states.items():
        groups.setdefault(state[:2], []).append(rank)
    report = ""
    for (verdict, details), ranks in sorted(groups.items(), key=lambda g: g[0][0].islower()):
        report += f"rank{'s' * (len(ranks) > 1)} {spell_ranks(ranks)} {verdict}"
        report += f":\n{details}" if details else ""
        report += f"{states[ranks[0]].captured}\n\n"
    return report


class _Monitor:
    """Watches from a thread on each rank, since the main one may be stuck in an MPI call."""

    def __init__(self, config: pytest.Config) -> None:
        self._mpi = mpi_library.load()
        self._comm, self._together, self._for_fixtures = (
            self._mpi.COMM_WORLD.Dup() for _ in range(3)
        )
        self._stderr = os.dup(2)  # while it is not captured
        self._timeout_seconds = float(config.getoption("mpi_timeout"))
        self._test, self._deadline = "collection", time.monotonic() + self._timeout_seconds
        self._grace_seconds = time_limits.grace_seconds()
        self._outcome: _State | None = None  # which ends the run
        self._failure: _State | None = None  # of the running test, on this rank
        self._failed_tests: list[str] = []
        self._told_of = self._failed_in = ""  # tests
        self._requests: list[Any] = []
        self._place: object = None
        self._still_since = math.inf
        self._is_between_tests = False
        self._exit_reason = ""
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="dpm test monitor", daemon=True)
        if mpi_library.has_threads():
            self._thread.start()

    def _state(self) -> _State:
        if self._outcome or (self._failure and self._is_between_tests):
            return self._outcome or self._failure  # type: ignore[return-value]
        if self._is_between_tests:
            return _State("had finished")
        where = _whereabouts()
        if self._failure:
            return self._failure._replace(
                details=f"{self._failure.details}\nand was here:\n{where}"
            )
        return _State("was here", where)

    def _has_stood_still(self) -> bool:
        """Whether the test has been in one call for DPM_GRACE, since a rank failed in it."""
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        place = self._test, frame.f_code, frame.f_lasti
        if place != self._place or self._is_between_tests or self._failed_in != self._test:
            self._place, self._still_since = place, time.monotonic()
        return time.monotonic() > self._still_since + self._grace_seconds

    def _spread_failure(self) -> None:
        comm = self._comm
        if self._failure and self._told_of != self._test:
            self._told_of = self._test
            for rank in range(comm.size):
                self._requests.append(comm.isend(self._test, rank, _FAILURE))
        while comm.iprobe(tag=_FAILURE):
            self._failed_in = comm.recv(tag=_FAILURE)
        self._requests = [request for request in self._requests if not request.Test()]

    def _watch(self) -> None:
        comm, has_told = self._comm, False
        while not self._stopping.wait(_LOOK_SECONDS):
            is_testing = not (self._outcome or self._is_between_tests)
            if is_testing and time.monotonic() > self._deadline:
                limit = f"HUNG for {self._timeout_seconds:g} s (--mpi-timeout)"
                self._outcome = _State(limit, _whereabouts())
            self._spread_failure()
            # A rank that holds Python's lock cannot tell that it is late, and would just exit.
            is_overdue = self._failure and time.monotonic() > self._deadline + _SETTLE_SECONDS
            if self._has_stood_still() or is_overdue:
                self._outcome = self._outcome or self._state()
            if self._outcome and not has_told:
                has_told, told_at = True, time.monotonic()
                if comm.rank > 0:
                    comm.send(None, 0, _NEWS)
            if comm.rank == 0 and (has_told or comm.iprobe(tag=_NEWS)):
                self._end_run(self._ask_everyone())
            if comm.rank > 0 and comm.iprobe(0, _QUESTION):
                comm.recv(None, 0, _QUESTION)
                comm.send(self._state(), 0, _ANSWER)
            if has_told and time.monotonic() > told_at + _SETTLE_SECONDS + 2 * _ANSWER_SECONDS:
                self._end_run({comm.rank: self._state()})  # rank 0 is holding Python's lock

    def _ask_everyone(self) -> dict[int, _State]:
        comm, others = self._comm, range(1, self._comm.size)
        time.sleep(_SETTLE_SECONDS)
        for rank in others:
            comm.send(None, rank, _QUESTION)
        states, deadline = {0: self._state()}, time.monotonic() + _ANSWER_SECONDS
        for rank in others:
            while not (came := comm.iprobe(rank, _ANSWER)) and time.monotonic() < deadline:
                time.sleep(0.01)
            silence = _State("did not answer: it may be in a call that holds Python's lock")
            states[rank] = comm.recv(None, rank, _ANSWER) if came else silence
        return states

    def _end_run(self, states: dict[int, _State]) -> None:
        report = f"\n{f' {self._test} ':=^80}\n{_describe(states)}"
        report += "".join(f"Before that, {test} had failed.\n" for test in self._failed_tests)
        with open(self._stderr, "w", errors="backslashreplace", closefd=False) as stderr:
            stderr.write(report)
        time.sleep(_LOOK_SECONDS)  # for the launcher to pass it on
        _core.abort()

    def _wait_for_all(self, is_last: bool = False) -> bool:
        """Return whether any rank has failed."""
        self._is_between_tests, news = True, bytearray([not is_last, bool(self._failure)])
        request = self._together.Iallreduce(self._mpi.IN_PLACE, news, self._mpi.BOR)
        while not request.Test():
            time.sleep(1e-4)
        if is_last and news[0]:
            self._end_with(_State("LEFT THE SESSION EARLY", self._exit_reason))
        return bool(news[1])

    def _end_with(self, outcome: _State) -> None:
        self._outcome = outcome
        if self._thread.is_alive():
            self._thread.join()
        self._end_run({self._comm.rank: outcome})

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._exit_reason = excinfo.exconly()

    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        """Hold the reports back until all ranks have finished the test."""
        self._test, self._deadline = item.nodeid, time.monotonic() + self._timeout_seconds
        self._failure, self._is_between_tests = None, False
        # The last resort, for a hang that keeps the thread from running.
        faulthandler.dump_traceback_later(
            self._timeout_seconds + 4 * _ANSWER_SECONDS, exit=True, file=self._stderr
        )
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        reports = runtestprotocol(item, log=False, nextitem=nextitem)
        faulthandler.cancel_dump_traceback_later()
        if self._wait_for_all():
            self._merge_failures(reports)
        for report in reports:
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def _merge_failures(self, reports: list[pytest.TestReport]) -> None:
        """Make one report on each rank the failure of all."""
        failures = self._together.allgather(self._failure)
        self._failure = None
        self._failed_tests.append(self._test)
        mpi_library.drop_strays(self._mpi.COMM_WORLD)  # or the next test would receive them
        if self._comm.size == 1:
            return
        merged = next((it for it in reports if it.failed), reports[-2])  # the last is the teardown
        failed = {rank: it for rank, it in enumerate(failures) if it}
        # pytest's short summary shows the first line.
        text = f"rank {min(failed)}: {failed[min(failed)].cause}\n\n{_describe(failed).rstrip()}"
        merged.outcome, merged.longrepr, merged.sections = "failed", text, []
        vars(merged).pop("wasxfail", None)

    def _note(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        if report.failed and not self._failure:
            captured = "".join(
                f"\n--- {title}, rank {self._comm.rank}\n{text.rstrip()}"
                for title, text in report.sections
            )
            crash = getattr(report.longrepr, "reprcrash", None)
            cause = (crash.message if crash else report.longreprtext).partition("\n")[0]
            self._failure = _State("FAILED", report.longreprtext, captured, cause)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        self._note(report := (yield))
        return report

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._note(report)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        tests = [item.nodeid for item in session.items]
        firsts, has_first_failed = self._together.bcast((tests, bool(self._failure)))
        if self._failure and not has_first_failed:
            self._end_with(self._failure)
        if tests != firsts or (has_first_failed and not self._failure):
            pairs = zip([*tests, None], [*firsts, "error"], strict=False)
            own, other = next(pair for pair in pairs if pair[0] != pair[1])
            self._end_with(_State("COLLECTED OTHER TESTS", f"{own} in place of rank 0's {other}"))
        self._failure = None
        self._wait_for_all()

    @pytest.fixture
    def shared_tmp_path(self, request: pytest.FixtureRequest) -> Path:
        """A new directory that is the same on all ranks: the ``tmp_path`` of rank 0."""
        own = request.getfixturevalue("tmp_path") if self._comm.rank == 0 else None
        return Path(self._for_fixtures.bcast(own))

    def pytest_sessionfinish(self) -> None:
        faulthandler.cancel_dump_traceback_later()
        self._failure = None
        self._wait_for_all(is_last=True)
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--mpi-timeout",
        type=float,
        default=300.0,
        metavar="SECONDS",
        help="end the run when a test takes longer on any rank (default 300)",
    )


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Monitor(config))
    reporter = config.pluginmanager.getplugin("terminalreporter")
    if reporter and mpi_library.load().COMM_WORLD.rank > 0:
        reporter._tw._file = open(os.devnull, "w")  # noqa: SIM115
