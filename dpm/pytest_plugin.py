"""A pytest plugin for suites that run under ``mpiexec -n N pytest -p dpm.pytest_plugin``.

Rank 0 alone shows progress. A failure or a hang on any rank ends the run, with one report that
has each different traceback once, and says where the other ranks were.
"""

import faulthandler
import os
import sys
import threading
import time
import traceback
from collections.abc import Generator
from typing import Any, NamedTuple

import pytest
from dpm._base import mpi_library
from dpm._control.formatting import spell_ranks

__all__: list[str] = []

_LOOK_SECONDS = 0.1
_SETTLE_SECONDS = 1.0  # for other ranks to fail alike, or to finish the test
_ANSWER_SECONDS = 3.0  # for a rank to say where it is
_NEWS, _QUESTION, _ANSWER = range(3)  # tags
_FRAMES_SHOWN = 6
_OWN_FRAMES = (f"{os.sep}_pytest{os.sep}", f"{os.sep}pluggy{os.sep}", "<frozen ", __file__)


def _whereabouts() -> str:
    stack = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
    frames = [f for f in stack if not any(own in f.filename for own in _OWN_FRAMES)]
    return "".join(traceback.format_list(frames[-_FRAMES_SHOWN:])).rstrip()


class _State(NamedTuple):
    verdict: str  # in capitals if it ends the run
    details: str = ""
    captured: str = ""


class _Monitor:
    """Watches from a thread on each rank, since the main one may be stuck in an MPI call."""

    def __init__(self, config: pytest.Config) -> None:
        self._mpi = mpi_library.load()
        self._comm, self._together = self._mpi.COMM_WORLD.Dup(), self._mpi.COMM_WORLD.Dup()
        self._stderr = os.dup(2)  # while it is not captured
        self._timeout_seconds = float(config.getoption("mpi_timeout"))
        self._test, self._deadline = "collection", time.monotonic() + self._timeout_seconds
        self._outcome: _State | None = None
        self._is_between_tests = False
        self._exit_reason = ""
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="dpm test monitor", daemon=True)
        if mpi_library.has_threads():
            self._thread.start()

    def _state(self) -> _State:
        if self._outcome:
            return self._outcome
        return _State(*["had finished"] if self._is_between_tests else ["was here", _whereabouts()])

    def _watch(self) -> None:
        comm, has_told = self._comm, False
        while not self._stopping.wait(_LOOK_SECONDS):
            is_testing = not (self._outcome or self._is_between_tests)
            if is_testing and time.monotonic() > self._deadline:
                limit = f"HUNG for {self._timeout_seconds:g} s (--mpi-timeout)"
                self._outcome = _State(limit, _whereabouts())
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
        groups: dict[tuple[str, str], list[int]] = {}
        for rank, state in states.items():
            groups.setdefault(state[:2], []).append(rank)
        report = f"\n{f' {self._test} ':=^80}\n"
        for (verdict, details), ranks in sorted(groups.items(), key=lambda g: g[0][0].islower()):
            report += f"rank{'s' * (len(ranks) > 1)} {spell_ranks(ranks)} {verdict}"
            report += f":\n{details}" if details else ""
            report += f"{states[ranks[0]].captured}\n\n"
        with open(self._stderr, "w", errors="backslashreplace", closefd=False) as stderr:
            stderr.write(report)
        time.sleep(_LOOK_SECONDS)  # for the launcher to pass it on
        mpi_library.abort(1)

    def _wait_for_all(self, is_last: bool = False) -> None:
        self._is_between_tests, goes_on = True, bytearray([not is_last])
        request = self._together.Iallreduce(self._mpi.IN_PLACE, goes_on, self._mpi.BOR)
        while not request.Test():
            time.sleep(1e-4)
        if is_last and goes_on[0]:
            self._end_with(_State("LEFT THE SESSION EARLY", self._exit_reason))

    def _end_with(self, outcome: _State) -> None:
        self._outcome = outcome
        if self._thread.is_alive():
            self._thread.join()
        self._end_run({self._comm.rank: outcome})

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._exit_reason = excinfo.exconly()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        faulthandler.cancel_dump_traceback_later()
        self._wait_for_all()
        self._test, self._deadline = item.nodeid, time.monotonic() + self._timeout_seconds
        self._is_between_tests = False
        # The last resort, for a hang that keeps the thread from running.
        faulthandler.dump_traceback_later(
            self._timeout_seconds + 3 * _ANSWER_SECONDS, exit=True, file=self._stderr
        )
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        if report.failed and self._comm.size > 1:
            captured = "".join(
                f"\n--- {title}, rank {self._comm.rank}\n{text.rstrip()}"
                for title, text in report.sections
            )
            self._end_with(_State("FAILED", report.longreprtext, captured))

    pytest_collectreport = pytest_runtest_logreport

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        tests = [item.nodeid for item in session.items]
        firsts = self._together.bcast(tests)
        if tests != firsts:
            own, other = next(p for p in zip([*tests, None], [*firsts, None]) if p[0] != p[1])  # noqa: B905
            self._end_with(_State("COLLECTED OTHER TESTS", f"{own} in place of rank 0's {other}"))

    def pytest_sessionfinish(self) -> None:
        faulthandler.cancel_dump_traceback_later()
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
