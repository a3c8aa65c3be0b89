"""The runner of ``dpm.run``: calls the user's function once in each world."""

from typing import Any

from dpm import _core
from dpm._base import current, mpi_library
from dpm._base.errors import MemberError, MemberLost, UsageError, is_refusal, users_traceback
from dpm._base.stderr import say
from dpm._data.store import Store
from dpm._protocols.rollup import rollup
from dpm._run import changed_arguments
from dpm._run.driver import Driver
from dpm._run.outcome import Outcome
from dpm._run.program import Program
from dpm._world import frames
from dpm._world.entry import SWALLOWED, Entry
from dpm._world.loops import Loops
from dpm._world.world import World


class FunctionRunner:
    def __init__(self, job: _core.Job, program: Program, context: Any) -> None:
        self._job, self._program, self._context = job, program, context
        self._arguments = program.arguments.read_only()
        self._warned: set[str] = set()
        self._cache: dict[str, Any] = {}

    def enter(self, driver: Driver, store: Store) -> None:
        entry = Entry(self._job, store)
        while self._enter_once(driver, entry):
            entry = Entry(self._job, store, mpi_library.wrap(self._job.inner).Dup())

    def _enter_once(self, driver: Driver, entry: Entry) -> bool:
        """Return whether the same world must be entered again, after a handover that failed."""
        program, store = self._program, entry.store
        loops = Loops(entry, program.checkpoints and program.checkpoints.every)

        def call() -> Any:
            driver.fill_store(entry)
            current.world = world = World(entry, loops, self._cache, self._context)
            args, kwargs = self._arguments
            with changed_arguments.watching(world, program.fn, self._arguments, self._warned):
                return frames.call_function(program.fn, world, *args, **kwargs)

        entry.saves = bool(program.checkpoints or program.supervisor)
        driver.observe(entry, loops)
        attempt = driver.attempt(entry, loops, call)
        for observer in driver.observers:
            observer.leave()
        if not attempt.resizing:
            driver.certify()
        stop = attempt.stop
        if entry.saves and (attempt.resizing or stop):
            stop = self._follow_cleanups(driver, entry, stop)
        entry.invalidate()
        strays = driver.release(entry, in_step=attempt.verdict is None)
        if attempt.verdict:
            self._end_after_failure(driver, attempt.verdict)
        elif stop:
            driver.end_with(stop)
        elif not attempt.resizing:
            self._end(driver, store, strays, attempt.value)
        elif ending := (driver.hand_over if entry.is_handing_over else driver.change)(
            store, strays
        ):
            driver.end_with(ending)
        else:
            return entry.is_handing_over
        return False

    def _follow_cleanups(
        self, driver: Driver, entry: Entry, stop: BaseException | None
    ) -> BaseException | None:
        """Save again if the function has changed data on its way out. Returns what ends the run."""
        try:
            if entry.has_cleanup_changed_data() and stop:
                for observer in driver.observers:
                    observer.save_again()
        except Exception as error:
            if not is_refusal(error) or isinstance(error, MemberLost):
                raise
            return error
        return stop

    def announce(self, error: BaseException, is_first: bool) -> None:
        if is_first and (text := self._describe(error)):
            say(text)

    def _describe(self, error: BaseException) -> str | None:
        """Return the text of a MemberError, or None if every caller gets the error as it is."""
        if is_refusal(error) or type(error) is KeyboardInterrupt:
            return None
        return f"rank {self._job.rank} of {self._job.size} failed:\n{users_traceback(error)}"

    def _end(self, driver: Driver, store: Store, strays: str | None, value: Any) -> None:
        outcome = Outcome(value)
        if strays:
            driver.warnings.append(strays)
        if unfired := store.describe_unfired():
            outcome.warnings.append(unfired)
        driver.end(outcome)

    def _end_after_failure(self, driver: Driver, verdict: BaseException) -> None:
        """The outcome is the error of the lowest rank that has one."""
        job, error = self._job, driver.raised
        comm = mpi_library.wrap(job.inner)
        first = comm.bcast(rollup(job.size if error is None else job.rank, comm, combine=min))
        if first == job.size:
            driver.end_with(verdict if isinstance(verdict, UsageError) else UsageError(SWALLOWED))
            return
        if error is not None and first == job.rank and (text := self._describe(error)):
            error = MemberError(text.rstrip(), job.rank)
        driver.end(Outcome(error=error), known_to=first)
