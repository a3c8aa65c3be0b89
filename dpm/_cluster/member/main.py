"""The program of a cluster's processes, and the runner that carries out its commands.

The members stay in one entry from command to command, so that handles in their namespace last.
Only a resize leaves it. The command is then entered again, after the set-up code.
"""

from __future__ import annotations

import ctypes
import json
import os
import sys
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from dpm import _core
from dpm._base import current, mpi_library
from dpm._base.errors import HandedOver, UsageError, is_refusal, refusal, users_traceback
from dpm._base.stderr import say
from dpm._cluster import messages
from dpm._cluster.member import displays, job_options
from dpm._cluster.member.connection import ClusterConnection, Interrupted
from dpm._cluster.member.declarations import Declarations, Makers
from dpm._cluster.member.namespace import Namespace
from dpm._cluster.member.replays import keeping_data
from dpm._cluster.member.views import Views
from dpm._cluster.messages import Call, Cell, Close, Command, Get, Put, Resize, Shown, Update, Value
from dpm._cluster.prelude import Prelude
from dpm._core import HAND_OVER
from dpm._data.kind import Kind, Names
from dpm._data.store import Store
from dpm._driver.driver import Attempt, Driver
from dpm._driver.outcome import Outcome
from dpm._files import script
from dpm._fingerprint.calls import variables_of
from dpm._link import messages as link_messages
from dpm._link.messages import ResizeRequest, Terms
from dpm._link.reporter import Reporter
from dpm._link.successor import Successor
from dpm._newcomers.arguments import Arguments
from dpm._newcomers.program import Greeter, Program, set_command
from dpm._newcomers.warm_owner import WarmOwner
from dpm._run.assembly import Control, Handover
from dpm._safety.inspector import Inspector
from dpm._safety.memory import Memory
from dpm._shipping import modules
from dpm._watchdog.watchdog import Watchdog
from dpm._world import frames
from dpm._world.entry import Declaration, Entry, issue_warnings
from dpm._world.loops import Loops
from dpm._world.world import World

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_STALE_ADVICE = "only set-up code runs again: declare it with `%%dpm --setup` or setup=True"


@dataclass
class Agenda:
    """What a newcomer needs to join in. It travels with the store, so values stay pickled."""

    command: Command | None
    prelude: Prelude = field(default_factory=Prelude)
    makers: Makers = field(default_factory=Makers)
    lasting: Names | None = None  # during a Call, what was declared outside it
    origin: tuple[int, int] = (0, 0)  # where that Call's changes and spells begin
    sources: dict[str, bytes] = field(default_factory=dict)  # of the modules that rank 0 has run

    def share_sources(self) -> None:
        """Rank 0's come before the caller's, since a cell may have imported or reloaded them."""
        modules.give(self.prelude.update.versions if self.prelude.update else {})
        modules.given |= self.sources
        self.sources = modules.loaded


def _swap_handles(a: Intracomm, b: Intracomm) -> None:
    """Swap in place, since the user's variables may hold either object."""
    mpi = mpi_library.load()
    kind = ctypes.c_char * mpi._sizeof(a)
    first, second = (kind.from_address(mpi._addressof(comm)) for comm in (a, b))
    first.raw, second.raw = second.raw, first.raw


class CommandRunner:
    def __init__(self, job: _core.Job, connection: ClusterConnection, reporter: Reporter) -> None:
        self._job, self._connection, self._reporter = job, connection, reporter
        self._namespace = Namespace()
        self.views = Views(job, connection, self._namespace)
        self._options: job_options.JobOptions | None = None  # of the running Call
        self._cache: dict[str, Any] = {}
        self._retired: list[Intracomm] = []  # replaced after a stop
        self._call_cache: dict[str, Any] = {}
        self._call_number = -1  # of the command that this and the options are for
        self._bound_outside_call: list[tuple[Kind[Any], dict[str, Any]]] = []
        self._owned_outside_call: int | None = None
        self._has_lost_data = False

    def announce(self, error: BaseException, is_first: bool) -> None:
        rank, size, is_interrupt = self._job.rank, self._job.size, isinstance(error, Interrupted)
        text = str(error) if is_interrupt else users_traceback(error).rstrip()
        as_it_is = error if is_refusal(error) else None
        missing = error.name if type(error) is NameError else None
        self._connection.send(
            messages.Failed(rank, size, text, as_it_is, is_interrupt, self._has_lost_data, missing)
        )

    def enter(self, driver: Driver, store: Store) -> None:
        self._driver = driver
        job, comm = self._job, None
        refused: BaseException | None = None
        while True:
            entry = Entry(job, store, comm)
            entry.stale_advice = _STALE_ADVICE
            self._connection.send(messages.Entered(entry.rank))
            # Outside the namespace its classes pickle by value, as a newcomer needs them.
            outer, sys.modules["__main__"] = sys.modules["__main__"], self._namespace.module
            resizing = self._serve(entry, refused)
            sys.modules["__main__"] = outer
            entry.invalidate()
            while self._retired:
                mpi_library.drop_strays(retired := self._retired.pop())
                retired.free()
            strays = driver.release(entry, in_step=True)
            self._owned_outside_call, self._bound_outside_call = None, []
            if not resizing:
                return driver.end(Outcome())
            if entry.is_handing_over:
                refused = driver.hand_over(store, strays)
            elif not (refused := driver.change(store, strays)):
                return None
            if isinstance(refused, HandedOver):
                return driver.end(Outcome())
            # The same world is entered again. After a refusal, the command fails there.
            if refused:
                job.resume(True)
            comm = mpi_library.wrap(job.inner).Dup()

    def _serve(self, entry: Entry, refused: BaseException | None) -> bool:
        """Carry out commands until one resizes, or return False after the last."""
        agenda: Agenda = entry.store.agenda
        agenda.share_sources()
        loops = Loops(entry)
        self._driver.observe(entry, loops)
        world = self._namespace.variables["world"] = World(entry, loops, self._cache, None)
        self._declarations = Declarations(entry, agenda.makers, self._cache)
        is_set_up = False

        def work() -> None:
            current.world = world
            self._fill_store(entry)
            if refused:
                raise refused
            self._namespace.catch_up(agenda.prelude)
            self._perform(entry, loops, command.work)

        while True:
            received = agenda.command or self._connection.receive()
            if isinstance(received, Update):
                is_set_up &= not self._will_reload(agenda.prelude.update, received)
                agenda.prelude.update = received
                continue
            command = agenda.command = received
            if isinstance(command.work, messages.Restore):
                agenda.prelude.steps, agenda.prelude.definitions = command.work
                is_set_up = False
            if isinstance(command.work, Close):
                return False
            self._connection.allow_stop(command.number)
            attempt = None if is_set_up else self._set_up(entry, loops, world, command.number)
            is_set_up = attempt is None
            attempt = attempt or self._driver.attempt(entry, loops, work)
            if self._options:
                self._options.leave()
            if attempt.resizing:
                return True
            refused = None
            self._conclude(entry, loops, command, attempt)

    def _will_reload(self, old: Update | None, new: Update) -> bool:
        """Whether any member will, so that all must run the set-up code again. Collective."""
        if new.versions == (old.versions if old else {}):
            return False
        own = any(modules.is_outdated(*item) for item in new.versions.items())
        return bool(mpi_library.wrap(self._job.inner).allreduce(own))

    def _fill_store(self, entry: Entry) -> None:
        self._has_lost_data = True
        self._driver.fill_store(entry)
        self._has_lost_data = False

    def _set_up(self, entry: Entry, loops: Loops, world: World, number: int) -> Attempt | None:
        """Replay the prelude, without what fails. Returns an attempt that was stopped, if any."""
        job, namespace, store = self._job, self._namespace, entry.store
        agenda: Agenda = store.agenda

        def note(declared: Declaration) -> None:
            index = namespace.replaying
            if index is not None and isinstance(cell := agenda.prelude.steps[index], Cell):
                self._declarations.note_replayed(cell, declared)

        def replay() -> None:
            current.world, displays.publish, namespace.replaying = world, None, None
            self._fill_store(entry)
            before = store.names()
            entry.on_declaration = note
            try:
                with keeping_data(entry):
                    namespace.replay(agenda.prelude)
            finally:
                entry.on_declaration = None
            displays.drop_figures()
            if agenda.lasting is not None:
                agenda.lasting |= store.names() - before
            if job.has_joiners and entry.rank == 0:
                for name in namespace.reassigned(agenda.prelude):
                    say(f"a cell has changed {name}, but newcomers get the value that you set")

        while agenda.prelude.steps or agenda.prelude.definitions:
            entry.is_setting_up = True
            attempt = self._driver.attempt(entry, loops, replay)
            entry.is_setting_up = False
            if attempt.verdict and not self._drop_culprit(
                agenda.prelude, store.left_loop is not None
            ):
                return attempt
            if attempt.verdict:
                self._revive(entry)
                self._connection.allow_stop(None)
                self._connection.allow_stop(number)
            job.resume(attempt.verdict is not None)
            entry.note_data()
            if not attempt.verdict:
                break
        return None

    def _drop_culprit(self, prelude: Prelude, has_resized: bool) -> bool:
        """Remove the first step that raised on any member, and return whether one had."""
        job, error, index, own = self._job, self._driver.raised, self._namespace.replaying, []
        if error is not None and index is not None and not isinstance(error, Interrupted):
            own = [(index, job.rank, users_traceback(error).rstrip())]
        culprits = mpi_library.wrap(job.inner).allreduce(own)
        if culprits:
            index, rank, text = min(culprits)
            occasion = "set-up code was run again, but"
            if has_resized:
                occasion = f"the resize to {job.size} was made, but set-up code then"
            report = (
                f"{occasion} failed on rank {rank}, and is dropped. Mend it and run it again. It "
                f"can use only what other set-up code and cluster[...] = have made:\n{text}"
            )
            self._connection.send(messages.Dropped(prelude.steps.pop(index).key, rank, report))
        return bool(culprits)

    def _revive(self, entry: Entry) -> None:
        """Replace the communicator: a broken-off collective's messages would confuse the next."""
        entry.ok, entry.unwinding, self._driver.raised = True, None, None
        self._retired.append(mpi_library.wrap(self._job.inner).Dup())
        _swap_handles(entry.comm, self._retired[-1])

    def _perform(self, entry: Entry, loops: Loops, work: messages.Work) -> None:
        namespace = self._namespace
        if isinstance(work, Resize):
            self._resize(entry, loops, work.request)
        elif isinstance(work, Put):
            namespace.put(work)
        elif isinstance(work, Get):
            if (whole := None if "." in work.name else self.views.gather(work.name)) is None:
                self._connection.hold(Value(entry.rank, namespace.get(work.name)))
            elif entry.rank == 0:
                self._connection.hold(Value(messages.WHOLE, whole))
        elif isinstance(work, (Cell, Call)):
            displays.publish = self._show if work.is_rich else None
            try:
                with self._declarations.following(work if isinstance(work, Cell) else None):
                    if isinstance(work, Cell):
                        self._execute(entry, work)
                    else:
                        self._call(entry, loops, work)
                for figure in displays.take_figures() if work.is_rich else ():
                    self._connection.send(Shown(figure, True))
            finally:
                if work.is_rich:
                    displays.drop_figures()
        issue_warnings(self._job)

    def _show(self, bundle: messages.Bundle) -> None:
        self._connection.send(Shown(bundle, False))

    def _execute(self, entry: Entry, cell: Cell) -> None:
        if cell.ranks is not None and max(cell.ranks) >= entry.size:
            problem = f"there is no rank {max(cell.ranks)}: the ranks are 0 to {entry.size - 1}"
            raise refusal(ValueError(problem))
        entry.store.agenda.prelude.definitions |= cell.definitions
        if cell.ranks is not None and entry.rank not in cell.ranks:
            return
        entry.is_setting_up = cell.is_setup
        if not cell.is_setup and isinstance(world := current.world, World):
            entry.inspector = Inspector(world, Memory({}), None)
        try:
            value = self._namespace.execute(cell)
        finally:
            entry.is_setting_up = False
            entry.end_inspection()
        if value is not None:
            self._connection.send(Shown(displays.bundle(value, cell.is_rich), True))

    def _call(self, entry: Entry, loops: Loops, call: Call) -> None:
        store, unpacker = entry.store, self._namespace.unpacker
        agenda: Agenda = store.agenda
        is_first = agenda.lasting is None
        if agenda.lasting is None:
            agenda.lasting, agenda.origin = store.names(), (len(store.history), len(store.spells))
        assert agenda.command
        if self._call_number != agenda.command.number:  # it was parked when its last job ended
            self._options, self._call_cache, self._call_number = None, {}, agenda.command.number
        self._owned_outside_call, entry.borrowed = len(entry.owned), agenda.lasting
        fn, arguments = unpacker.unpack_call(call.parcel)
        args, kwargs = arguments.read_only()

        def enter(world: World) -> Any:
            return frames.call_function(fn, world, *args, **kwargs)

        hooks, observers = list(entry.hooks), loops.observers
        self._bound_outside_call = [(kind, dict(kind.bound)) for kind in store.kinds]
        if self._options is None:
            self._options = job_options.JobOptions(self._job, call, unpacker, agenda.origin[0])
        try:
            loops.observers = [*self._options.enter(entry, loops, is_first), *observers]
            current.world = world = World(entry, loops, self._call_cache, None, agenda.origin)
            entry.inspector = Inspector(world, Memory(variables_of(fn, args, kwargs)), enter)
            entry.inspector.may_resize = bool(call.policy or call.built_in_policy)
            entry.saves = bool(call.checkpoints)
            with loops.watching_files():
                value = enter(world)
        finally:
            entry.hooks, entry.borrowed, loops.observers = hooks, set(), observers
            entry.end_inspection()
        if entry.rank == 0:
            self._connection.hold(Value(0, unpacker.pack("the result", value)))

    def _resize(self, entry: Entry, loops: Loops, request: ResizeRequest | None) -> None:
        """A loop of one step makes the change, and records it as any other."""
        job, store = self._job, entry.store
        if store.left_loop is None and request is None:
            job.complete_plan()
        elif store.left_loop is None and request is not None:
            if request.refit == link_messages.HAND_OVER:
                loops.flag_next_step(HAND_OVER)
            else:
                job.refit(*request[:4]) if request.hosts else job.resize(request.size, True)
        observers = loops.observers
        loops.observers = [it for it in observers if isinstance(it, Handover)]
        try:
            for _ in loops.open(1, "between commands"):
                pass
            store.spells.pop()
        finally:
            loops.close()
            loops.observers = observers

    def _end_call(self, entry: Entry, in_step: bool) -> None:
        agenda: Agenda = entry.store.agenda
        if self._owned_outside_call is not None:
            self._driver.release(entry, in_step, keep=self._owned_outside_call)
        if in_step and (stray := mpi_library.drop_strays(entry.comm)):
            self._driver.warnings.append(stray)
        if agenda.lasting is not None:
            entry.forget(entry.store.keep_only(agenda.lasting))
        while self._bound_outside_call:
            kind, bound = self._bound_outside_call.pop()
            kind.rebind(bound)
        agenda.lasting = self._owned_outside_call = self._options = None
        self._call_cache = {}

    def _conclude(self, entry: Entry, loops: Loops, command: Command, attempt: Attempt) -> None:
        """Make ready for the next command, after any resize that this one has asked for."""
        store, work, stopped = entry.store, command.work, attempt.verdict is not None
        agenda: Agenda = store.agenda
        if stopped:
            self._revive(entry)
        elif isinstance(work, (Put, Cell)):
            agenda.prelude.add(work)
        if isinstance(work, Call):
            self._end_call(entry, in_step=not stopped)
            job_options.end(entry, loops, has_finished=not stopped)
        agenda.makers.declared.clear()
        while self._driver.warnings:
            say(self._driver.warnings.pop(0))
        store.loops.clear()
        store.reached.clear()
        store.rehearsed.clear()
        store.dropped = dict.fromkeys(store.dropped, 0)  # no later command repeats them
        entry.drops.clear()
        store.left_loop = None
        if self._job.is_asker and (stopped or isinstance(work, Resize)):
            self._reporter.report_view()
        self._connection.allow_stop(None)
        has_plans = self._job.resume(stopped) or loops.has_flagged_step
        entry.note_data()
        agenda.command = Command(command.number, Resize(None)) if has_plans else None
        if has_plans:
            self._connection.send()  # this member may be about to leave
        else:
            verdict = attempt.verdict if isinstance(attempt.verdict, UsageError) else None
            self._connection.send(messages.Done(entry.size, verdict))


def assemble(job: _core.Job, program: Program, successor: Successor | None = None) -> Driver:
    """Make the driver of a cluster's process, and connect it to the cluster."""
    terms, watchdog = program.terms, Watchdog(job, saves=False)
    assert terms
    connection = ClusterConnection(terms, job)
    reporter = Reporter(job, connection.link, terms)
    runner = CommandRunner(job, connection, reporter)
    driver = Driver(job, runner, watchdog, to_all=False)
    driver.observers += Handover(job, terms, successor), runner.views, connection
    driver.observers.append(Control(job, reporter, relays=False))
    return driver


def main() -> None:
    """The program of a cluster's launch processes."""
    fields, size, reserve, path = json.loads(os.environ.pop(messages.VARIABLE))
    terms, world = Terms(*fields), mpi_library.load().COMM_WORLD
    sys.path[:] = path
    script.stop_listening()
    program = Program(main, Arguments((), {}), False, False, False, terms=terms)
    store = Store(agenda=Agenda(Command(0, None)))
    successor = Successor(terms) if terms.is_successor else None
    job = _core.create(world.py2f(), size, 0, False)
    driver = assemble(job, program, successor)
    if successor:
        job.shift_clock(successor.get_brief(world)[1])
    if job.id == 0:
        greeter = Greeter(main, program.arguments, None)
        (greeting := greeter.pack(assemble, program)).give_to(job)
        driver.observers.append(
            warm := WarmOwner(job, greeting.private[0], greeter.list_imports, False)
        )
        set_command(job, warm, reserve)
    if successor and job.rank >= 0:
        store.restores = "handover"
        successor.receive(job, store)  # now, since its agenda says what to do
    driver.run(store, size)
