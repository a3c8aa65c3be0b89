"""An entry's files: ``world.open``, what is appended, and what a set-up reads or may destroy.

The set-up is all that the next entry would run again on its way back to the loop. So an act is
kept under its place in the loops, and belongs to the set-up for as long as that place is open.
"""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import IO, TYPE_CHECKING, Any, Protocol

from dpm import _core
from dpm._base import checks, mpi_library
from dpm._base.errors import UsageError
from dpm._data.store import Store
from dpm._files import appended, audit, held_open, opening
from dpm._files.audit import DESTRUCTIVE, READING, Act, Verb
from dpm._files.buffers import Buffers
from dpm._files.inputs import Changes, Inputs, Place
from dpm._files.outputs import Outputs
from dpm._files.protection import Repeated, is_within, now
from dpm._files.script import is_certain, top_level
from dpm._files.steps import Steps
from dpm._fingerprint import digests

if TYPE_CHECKING:
    from _typeshed import StrOrBytesPath

REMEDY = (
    "All that comes before the loop runs again after each resize, resume and recovery. Open the "
    "file by world.open(path), or move that line into world.once(name, fn)"
)
_HELD_OPEN = (
    "a library holds {0} open for writing between steps. After a change it would open the file "
    "again, and empty it or repeat output. Have it write a file for each step, or none. If the "
    "content does not matter, call world.scratch({0!r})"
)
COMPRESSED = ".gz", ".bz2", ".xz", ".zst"  # whose streams are whole only once they are closed
_MOST_EXPOSED = 100


class Holder(Protocol):
    """What the files need of their entry."""

    job: _core.Job
    store: Store
    owned: list[Any]
    is_rehearsal: bool
    saves: bool


class Files:
    def __init__(self, entry: Holder) -> None:
        self._entry = entry
        self._find_place: Callable[[], Place] | None = None  # while the function runs
        self._is_stepping: Callable[[], bool] = lambda: False
        self._is_in_once = False
        self._acts: dict[Place, Repeated] = {}  # since the last loop opened
        self._set_up: list[tuple[Place, Repeated]] = []  # those that a loop has followed
        self._buffers = Buffers()
        self._unmarked: set[str] = set()  # appended files that may have grown since their marks
        self._firsts: dict[str, appended.Mark | None] = {}  # None once it is in the journals
        self._opened: set[str] = set()
        self._growing: set[str] = set()  # appended to by a step that has not begun them anew
        self._muted: list[opening.Muted] = []
        self._markers: dict[str, str] = {}  # by the path of their file
        self._last_file: IO[Any] | None = None
        self._forget_readings()
        self._restored_at = 0.0  # from a checkpoint or a snapshot, until the loop opens
        self.home = ""  # the working directory in which the function was entered

    def _forget_readings(self) -> None:
        self._inputs = Inputs(self._is_scratch, lambda: self._outputs.since)
        self._steps = Steps(self._entry.job, self._is_scratch)
        self._updatable = dict(top_level.updatable)  # opened outside the steps, to read and write

    @property
    def _outputs(self) -> Outputs:
        return self._entry.store.outputs

    def _is_scratch(self, path: str) -> bool:
        """Whether world.scratch has named that file, or a folder above it."""
        if not (names := self._entry.store.scratch_paths):
            return False
        homes = self.home, _core.working_directory()
        paths = {os.path.normpath(os.path.join(at, it)) for it in names for at in homes}
        return is_within(path, paths)

    # ---- Following the function ----

    @contextlib.contextmanager
    def watching(
        self, place: Callable[[], Place], is_stepping: Callable[[], bool]
    ) -> Iterator[None]:
        """The user's function runs within this."""
        if self._entry.is_rehearsal:
            yield
            return
        self._find_place, self._is_stepping = place, is_stepping
        self._acts, self._set_up, self._firsts, self._opened = {}, [], {}, set()
        self._unmarked = self._buffers.flush(top_level.appended)
        self._forget_readings()
        self.home = _core.working_directory()
        try:
            with audit.listening(self._hear, lambda: self._entry.saves or not is_stepping()):
                yield
        except BaseException:
            with contextlib.suppress(OSError):  # so that the next entry starts where this one did
                if _core.working_directory() != self.home:
                    os.chdir(self.home)
            raise
        finally:
            self._find_place = None

    @contextlib.contextmanager
    def unrepeated(self) -> Iterator[None]:
        """Later entries skip the code within this."""
        earlier, self._is_in_once = self._is_in_once, True
        try:
            yield
        finally:
            self._is_in_once = earlier

    def _hear(self, act: Act) -> None:
        if act.verb in (Verb.EMPTY, Verb.APPEND):
            held_open.opened_by_python.add(act.path)
        if act.is_logging or self._find_place is None:
            return
        place, outputs = self._find_place(), self._outputs
        if act.verb is Verb.LIST:
            self._steps.note_listing(act.path)
        elif self._is_stepping():
            if self._entry.saves:
                self._steps.hear(act, place, outputs)
        elif act.verb in (Verb.UPDATE, Verb.QUERY):
            self._updatable[act.path] = act
        elif act.verb is Verb.READ:
            at, is_repeat = None if self._is_in_once else place, bool(self._entry.store.left_loop)
            self._inputs.note_reading(act, at, outputs.read, is_repeat)
        if act.verb not in READING:
            self._note_writing(act, place)

    def _note_writing(self, act: Act, place: Place) -> None:
        self._inputs.note_writing(act.path)
        if not self._is_in_once:
            is_back = self._entry.store.left_loop is None
            if place not in self._acts:
                self._acts = {at: it for at, it in self._acts.items() if place[: len(at)] == at}
            protection = None if is_back else self._outputs.protection()
            self._acts.setdefault(place, Repeated()).hear(act, protection, REMEDY)
        self._buffers.note_opening(act.path)
        if act.verb is Verb.APPEND:
            self._note_appending(act.path)
            if not self._steps.has_begun_anew(act.path, place):
                self._growing.add(act.path)
        elif self._outputs.appended:
            if act.path in self._outputs.appended:
                self._unmarked.add(act.path)
            if act.verb in DESTRUCTIVE:
                self._note_losses(act)

    def _note_losses(self, act: Act) -> None:
        """A resume from an earlier save would continue those files."""
        outputs, is_folder = self._outputs, os.path.isdir(act.path)
        for path in [*outputs.appended] if is_folder else outputs.appended.keys() & {act.path}:
            is_needed = path in self._growing if self._is_stepping() else outputs.has_grown(path)
            if is_needed and is_within(path, {act.path}) and not self._is_scratch(path):
                for journal in outputs.journals():
                    journal.add_loss(path, None if is_folder else act.target)

    def _note_appending(self, path: str) -> None:
        self._unmarked.add(path)
        if path not in self._firsts and path not in self._outputs.appended:
            self._firsts[path] = None
            if self._outputs.journals():
                self._firsts[path] = appended.mark(path)
                if self._is_stepping():
                    self._write_journals([path])

    def _write_journals(self, paths: list[str]) -> None:
        for path in paths:
            if first := self._firsts[path]:
                self._firsts[path] = None
                for journal in self._outputs.journals():
                    journal.add(path, first)

    @audit.alone()
    def require_no_strangers(self) -> None:
        """A set-up that looks for files must find at a resume or a recovery those that it had."""
        outputs, restored_at, self._restored_at = self._outputs, self._restored_at, 0.0
        if not (restored_at and outputs.until) or outputs.accepts_inputs:
            return
        if problem := self._inputs.find_stranger(outputs.read, outputs.until, restored_at):
            raise UsageError(problem)

    def accept_inputs(self, names: Iterable[str], may_differ: bool) -> None:
        self._inputs.accept(names, may_differ)

    @audit.alone()
    def end_set_up(self) -> None:
        """A loop is about to open, and the members will vote on that."""
        if self._acts and self._find_place:
            place = self._find_place()
            self._acts = {at: it for at, it in self._acts.items() if place[: len(at)] == at}
            self._buffers.flush({path for it in self._acts.values() for path in it.written})

    @audit.alone()
    def begin_steps(self) -> None:
        """All members have ended their set-up, or the part of it that comes before that loop."""
        if self._entry.saves:
            self._steps.set_clock()
        if self._entry.store.left_loop is None:
            self._unmute()
        if self._acts:
            self._set_up = [*self._open_set_up(), *self._acts.items()]
            for acts in self._acts.values():
                self._outputs.news.remade |= acts.end()
            self._acts = {}
        self._write_journals(list(self._firsts))
        if self._updatable and self._entry.saves:
            for path in self._buffers.flush(self._updatable):
                self._steps.hold(self._updatable[path], self._outputs)
            self._updatable = {}

    def _unmute(self) -> None:
        while self._muted:
            self._muted.pop().restore()

    def _open_set_up(self) -> list[tuple[Place, Repeated]]:
        place = self._find_place() if self._find_place and self._set_up else ()
        return [(at, acts) for at, acts in self._set_up if place[: len(at)] == at]

    # ---- Between two steps ----

    @property
    def is_touched(self) -> bool:
        """Whether the set-up has written or removed a file, but by world.open or world.once."""
        is_ending = self._acts and not self._is_stepping()
        return bool(is_ending or self._open_set_up())

    @property
    def has_inputs(self) -> bool:
        return bool(self._inputs)

    @audit.alone()
    def find_input_changes(self) -> Changes:
        if not (self._find_place and self._inputs):
            return Changes(None, False)
        return self._inputs.find_changes(self._find_place())

    def find_kept_state(self) -> str | None:
        """Describe a file in which the steps keep values that no save holds. Collective."""
        if not self._entry.saves:
            return None
        return self._steps.find_problem(self._outputs, self._buffers.flush)

    def _find_exposed(self) -> Iterator[tuple[Act, str]]:
        remade = set[str]()  # by a later part of the set-up
        for _, acts in reversed(self._open_set_up()):
            self._buffers.flush(acts.written)
            yield from ((act, path) for act, path, _ in acts.find_exposed() if path not in remade)
            remade.update(acts.destroyed)

    @property
    @audit.alone()
    def is_exposed(self) -> bool:
        """Whether the set-up would destroy the steps' output, were it to take the same branches."""
        return any(self._find_exposed())

    @audit.alone()
    def find_threat(self, may_hand_over: bool = False) -> str | None:
        """Describe code that would run again, and destroy what the steps have written. Local."""
        outputs = self._outputs
        if act := next((it for it, _ in self._find_exposed() if is_certain(it)), None):
            return f"{act} again, and the steps have written there since. {REMEDY}"
        saved = {os.path.realpath(outputs.checkpoints)} if outputs.checkpoints else set()
        if path := held_open.find(lambda it: is_within(it, saved) or self._is_scratch(it)):
            return _HELD_OPEN.format(os.path.relpath(path))
        saves = outputs.checkpoints and not top_level.starts_afresh(outputs.checkpoints)
        if not (saves or may_hand_over):
            return None
        self._buffers.flush(top_level.repeated.written)
        return top_level.find_threat(outputs.remade | outputs.news.remade)

    @audit.alone()
    def note(self) -> None:
        """Tell the store how the files stand, for the move or the save that comes next."""
        outputs = self._outputs
        outputs.news.read |= self._inputs.news(outputs.read)
        if outputs.checkpoints:
            self._buffers.flush(top_level.repeated.written)
            of_script = top_level.find_exposed(outputs.remade | outputs.news.remade)
            exposed = itertools.chain(self._find_exposed(), of_script)
            outputs.news.exposed = {path for _, path in itertools.islice(exposed, _MOST_EXPOSED)}
        held = self._buffers.flush(self._unmarked)
        for path in self._unmarked:
            is_unfinished = path in held and path.endswith(COMPRESSED)
            mark = appended.UNCUTTABLE if is_unfinished else appended.mark(path)
            if mark != outputs.appended.get(path):
                outputs.news.appended[path] = mark
        self._unmarked = held
        self._remove_markers([path for path in self._markers if outputs.has_opened(path)])

    def _remove_markers(self, paths: list[str]) -> None:
        for path in paths:
            with contextlib.suppress(OSError):
                os.unlink(self._markers.pop(path))

    @audit.alone()
    def close(self) -> None:
        """All members have left the function."""
        if self._entry.is_rehearsal:
            return
        with contextlib.suppress(OSError):  # closing the file will say so
            self._unmute()
            if self._unmarked or self._inputs.news(self._outputs.read):
                self.note()
        self._remove_markers(list(self._markers))

    def cut_back(self, journal: appended.Journal | None) -> None:
        """Bring the appended files back to the step that has been restored. Collective."""
        job = self._entry.job
        checks.agree(job, "resume(files)")  # so that none is still flushing
        comm, outputs = mpi_library.wrap(job.inner), self._outputs
        marks, losses = journal.read() if journal and job.rank == 0 else ({}, {})
        marks |= outputs.appended
        absent = comm.bcast([path for path, it in marks.items() if it == appended.ABSENT])
        held = set[str]().union(*comm.allgather(self._buffers.flush(absent))) if absent else ()

        def cut() -> None:
            renamed = appended.find_renamed(marks, losses, outputs.accepts_inputs)
            appended.cut_back(marks, renamed, held)

        if job.rank == 0:
            checks.checked(job, "resume", cut)
        self._restored_at = now()
        checks.agree(job, "resume()")

    # ---- world.open ----

    def _token(self) -> str | None:
        """Return what is alike on all members of this world, and on no other."""
        job, store = self._entry.job, self._entry.store
        if job.size == 1:
            return None
        first = next(row for row in job.processes() if row[2] == 0)
        return digests.of_text(ascii((first[3:], store.outputs.since, len(store.history))))

    def open(self, name: StrOrBytesPath, mode: str, options: dict[str, Any]) -> IO[Any]:
        entry, outputs = self._entry, self._outputs
        opening.check_mode(mode)
        path, appending = os.path.realpath(os.fsdecode(name)), "a" + mode[1:]
        with open(os.devnull, appending, **options):  # a bad option must not cost the file
            pass
        is_file = os.path.isfile(name) or not os.path.exists(name)
        is_known = outputs.has_opened(path) or (path in outputs.appended and mode[0] == "w")
        if entry.is_rehearsal or not is_file:
            file = open(os.devnull if entry.is_rehearsal else name, appending, **options)  # noqa: SIM115
        else:
            if not is_known and path not in self._opened:
                self._begin_file(path, must_empty=mode[0] == "w")
            file = open(name, appending, **options)  # noqa: SIM115
            self._buffers.add(file, path)
            if self._find_place:
                self._unmarked.add(path)
            if is_known and entry.store.left_loop is not None:
                self._muted.append(opening.Muted(file))
        if self._last_file and self._last_file.closed and entry.owned[-1] is self._last_file:
            entry.owned.pop()  # as when each step opens it
        entry.owned.append(file)
        self._last_file = file
        return file

    def _begin_file(self, path: str, must_empty: bool) -> None:
        if must_empty and (marker := opening.empty_once(path, self._token())):
            self._markers[path] = marker
        elif not must_empty and self._find_place:
            self._note_appending(path)
        self._opened.add(path)
        self._outputs.news.opened[path] = self._outputs.since if self._find_place else 0
