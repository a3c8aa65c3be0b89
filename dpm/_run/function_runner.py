"""The runner of ``dpm.run``: calls the user's function once in each world."""

from typing import Any

from dpm import _core
from dpm._base import current, mpi_library
from dpm._base.errors import MemberError, UsageError, is_refusal, users_traceback
from dpm._base.stderr import say
from dpm._data.store import Store
from dpm._driver.driver import Driver
from dpm._driver.outcome import Outcome
from dpm._fingerprint.calls import variables_of
from dpm._newcomers.program import Program
from dpm._protocols.rollup import rollup
from dpm._safety.inspector import Inspector
from dpm._safety.memory import Memory
from dpm._world import frames
from dpm._world.entry import SWALLOWED, Entry
from dpm._world.loops import Loops
from dpm._world.world import World


class FunctionRunner:
    def __init__(self, job: _core.Job, program: Program, context: Any) -> None:
        self._job, self._program, self._context = job, program, context
        self._arguments = program.arguments.read_only()
        is_whole_launch = job.process_count == mpi_library.load().COMM_WORLD.size
        self._memory = Memory(variables_of(program.fn, *self._arguments), is_whole_launch)
        self._cache: dict[str, Any] = {}

    def enter(self, driver: Driver, store: Store) -> None:
        entry = Entry(self._job, store)
        while self._enter_once(driver, entry):
            entry = Entry(self._job, store, mpi_library.wrap(self._job.inner).Dup())

    def _call(self, world: World) -> Any:
        args, kwargs = self._arguments
        return frames.call_function(self._program.fn, world, *args, **kwargs)

    def _enter_once(self, driver: Driver, entry: Entry) -> bool:
        """Return whether the same world must be entered again, after a handover that failed."""
        program, store = self._program, entry.store
        loops = Loops(entry, program.checkpoints and program.checkpoints.every)

        def call() -> Any:
            driver.fill_store(entry)
            current.world = world = World(entry, loops, self._cache, self._context)
            entry.inspector = inspector = Inspector(world, self._memory, self._call)
            inspector.may_hand_over = bool(program.terms and program.terms.may_queue)
            inspector.may_resize = bool(
                program.policy
                or program.has_built_in_policy
                or program.lifeline
                or inspector.may_hand_over
            )
            inspector.may_be_asked = program.is_named
            inspector.check_start()
            with loops.watching_files():
                value = self._call(world)
            entry.flush_owned()
            return value

        entry.saves = bool(program.checkpoints or program.lifeline)
        driver.observe(entry, loops)
        attempt = driver.attempt(entry, loops, call)
        for observer in driver.observers:
            observer.leave()
        if not attempt.resizing:
            driver.certify()
        entry.invalidate()
        strays = driver.release(entry, in_step=attempt.verdict is None)
        if attempt.verdict:
            self._end_after_failure(driver, attempt.verdict)
        elif attempt.stop:
            driver.end_with(attempt.stop)
        elif not attempt.resizing:
            self._end(driver, store, strays, attempt.value)
        elif ending := (driver.hand_over if entry.is_handing_over else driver.change)(
            store, strays
        ):
            driver.end_with(ending)
        else:
            return entry.is_handing_over
        return False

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
