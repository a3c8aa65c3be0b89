"""A launch process's place among the launches of one ``dpm run``, from one ``dpm.run`` to the next.

A successor runs the script from its top. It gets the outcomes of the runs that the job has behind
it, and takes over the one that is under way.
"""

import contextlib
import io
import pickle
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dpm import _core
from dpm._base import mpi_library, payloads, usage
from dpm._base.errors import Error, HandedOver, UsageError
from dpm._base.run_options import RUN_OPTIONS
from dpm._checkpoint import loading
from dpm._data.store import Store
from dpm._driver.outcome import Outcome
from dpm._fingerprint.calls import Call, Digests, summarize
from dpm._link.link import Link
from dpm._link.messages import Brief, Terms, Usage
from dpm._link.successor import Successor

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_MOST_KEPT_BYTES = 1 << 28
_LOCK_SECONDS = 0.05  # between two tries for the old launch's lock
_Run = tuple[Digests | None, bytes]  # a call, and its pickled outcome
_PARTIAL_RUN = "the script has called dpm.run on a part of MPI.COMM_WORLD"


class _LimitedFile(io.BytesIO):
    def __init__(self, room: int) -> None:
        super().__init__()
        self._room = room

    def write(self, data: Any) -> int:
        self._room -= memoryview(data).nbytes
        if self._room < 0:
            raise ValueError(f"the results so far exceed {_MOST_KEPT_BYTES >> 20} MiB")
        return super().write(data)


@contextlib.contextmanager
def _claiming_once_free(root: Path) -> Iterator[None]:
    """The old launch writes no more checkpoints, but holds their directory until it has ended."""
    closing = threading.Event()

    def hold() -> None:
        while not closing.wait(_LOCK_SECONDS):
            with contextlib.suppress(UsageError), loading.claim(root):
                closing.wait()

    (thread := threading.Thread(target=hold, name="dpm checkpoint lock", daemon=True)).start()
    try:
        yield
    finally:
        closing.set()
        thread.join()


def _find_difference(old: Digests | None, new: Call | None) -> str | None:
    if old is None or new is None:
        return "the function's arguments or globals cannot be compared"
    found = new.differences(old)
    return f"its call of dpm.run differs: {summarize(found)}" if found else None


class Succession:
    def __init__(self, terms: Terms | None) -> None:
        self.terms = terms
        self._successor = Successor(terms) if terms and terms.is_successor else None
        self._briefed: list[_Run] | None = None  # the job's, with no outcome for the last
        self._brief: Callable[[], tuple[Brief, bytes]] | None = None  # for a successor
        self._clock_shift = 0.0
        self._runs: list[_Run] = []  # on rank 0, and any replayed
        self._kept_bytes = 0
        self.obstacle: str | None = None  # to any later handover
        self._has_handed_over = self._is_answering = False

    @property
    def successor(self) -> Successor | None:
        """None unless this launch has yet to get the job."""
        return None if self._successor is None or self._successor.has_the_job else self._successor

    def begin_run(self, comm: "Intracomm") -> Terms | None:
        """Return the terms, if a run on that communicator can be handed over."""
        if self._has_handed_over:  # and the script has caught that
            raise HandedOver(0)
        mpi = mpi_library.load()
        if mpi.Comm.Compare(comm, mpi.COMM_WORLD) in (mpi.IDENT, mpi.CONGRUENT):
            return self.terms
        if self.successor:
            self.successor.fail(_PARTIAL_RUN)
        self.obstacle = _PARTIAL_RUN
        return None

    def replay(self, comm: "Intracomm", call: Call | None) -> Outcome | None:
        """In a successor, check rank 0's call. Return its outcome, if the job has it behind it."""
        if not (successor := self.successor):
            return None
        if self._briefed is None:
            data, self._clock_shift = successor.get_brief(comm)
            self._briefed = pickle.loads(data)
        old, pickled = self._briefed[len(self._runs)]
        difference = _find_difference(old, call) if comm.rank == 0 else None
        if comm.bcast(difference):
            successor.fail(difference)
        if not pickled:
            return None
        self._runs.append((old, pickled))
        self._kept_bytes += len(pickled)
        try:
            return Outcome(*pickle.loads(pickled))
        except Exception as error:
            successor.fail(f"it cannot unpickle the result of an earlier run: {error!r}")

    def set_clock(self, job: _core.Job) -> None:
        job.shift_clock(self._clock_shift)

    def attend(
        self, job: _core.Job, link: Link, call: Call | None, store: Store
    ) -> contextlib.ExitStack:
        """On the owner, answer the supervisor's questions for as long as the result is open."""
        held, ahead = contextlib.ExitStack(), job.now() - time.monotonic()

        def brief() -> tuple[Brief, bytes]:
            runs = [*self._runs, (call.digests(store.fresh_paths) if call else None, b"")]
            return Brief(time.monotonic() + ahead, time.time()), pickle.dumps(runs)

        if not self._is_answering:
            self._is_answering = True
            threading.Thread(target=self._answer, args=[link], name="dpm link", daemon=True).start()
        self._brief = brief
        held.callback(setattr, self, "_brief", None)
        if self.successor and (root := store.outputs.checkpoints):
            self.successor.on_verdict = lambda: held.enter_context(_claiming_once_free(Path(root)))
        return held

    def _answer(self, link: Link) -> None:
        with contextlib.suppress(Error):
            while True:
                id_, members = link.wait_for(_core.QUESTIONS).message
                if members:
                    usage.add_usage(members)
                    link.tell(Usage(members), id_=id_)
                elif brief := self._brief:
                    link.tell(*brief(), id_)
                    del brief

    def guard(self, run: Callable[[], Outcome], is_first: bool) -> Outcome:
        """Keep a successor's script from going on after a run that it never got."""
        try:
            outcome = run()
        except BaseException as error:
            if self.successor:
                self.successor.fail(repr(error))
            raise
        if self.successor:
            lines = str(outcome.error or "its function returned before its loop").splitlines()
            self.successor.fail(" ".join(dict.fromkeys([lines[0], lines[-1]])) * is_first)
        self._has_handed_over = isinstance(outcome.error, HandedOver)
        return outcome

    def keep(
        self,
        function: str,
        before: Call | None,
        describe: Callable[[], Call | None],
        store: Store,
        outcome: Outcome,
    ) -> None:
        """On rank 0, keep a copy of a run's outcome for any successor, which gets nothing else."""
        if self.terms is None or self.obstacle or self._has_handed_over:
            return
        after = describe() if before else None
        if before and after and (changes := after.changes_since(before, store.scratch_paths)):
            self.obstacle = (
                f"its earlier run of {function} has changed globals or arguments "
                f"({summarize(changes)}), and a new launch would get only that run's result. "
                "Return such values from the function"
            )
            self._runs = []
            return
        file = _LimitedFile(_MOST_KEPT_BYTES - self._kept_bytes)
        try:
            payloads.ByNameIfPossible(file, 5).dump((outcome.value, outcome.error))
        except Exception as error:
            self.obstacle = f"the result of its earlier run of {function} was not kept ({error})"
            self._runs = []
            return
        self._runs.append((before.digests(store.fresh_paths) if before else None, file.getvalue()))
        self._kept_bytes += file.tell()


current = Succession(Terms(*RUN_OPTIONS.terms) if RUN_OPTIONS.terms else None)
