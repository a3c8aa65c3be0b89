"""Entering the function again at the same size, on a copy of the store, as far as its loop.

The running entry waits between two steps meanwhile, and finds everything as it has left it.
"""

from __future__ import annotations

import copy
import dataclasses
import os
import time
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NamedTuple

from dpm import _core
from dpm._base import checks, current, mpi_library
from dpm._base.copies import copy_together
from dpm._base.errors import Unwinding, UsageError, is_refusal, users_traceback
from dpm._core import objects_in
from dpm._data.kind import Kind
from dpm._data.kinds.array.blocks import Blocks
from dpm._data.kinds.keep import Attributes
from dpm._data.kinds.once import Results
from dpm._data.kinds.state import Values
from dpm._data.kinds.tally import Tallies
from dpm._data.store import Store
from dpm._files import audit
from dpm._files.stand_ins import StandIns
from dpm._fingerprint.differences import Difference
from dpm._fingerprint.graph import Graph
from dpm._safety import messages, muffling
from dpm._safety.survey import MOST_OBJECTS, Survey, users_frames
from dpm._safety.threads import Threads
from dpm._safety.undo import Undo, spoil
from dpm._world import frames
from dpm._world.entry import SWALLOWED, Entry
from dpm._world.files import COMPRESSED
from dpm._world.inspection import Inspector
from dpm._world.levels import Level
from dpm._world.loops import Loops
from dpm._world.world import World

Enter = Callable[[World], Any]  # calls the user's function

_LEAST_WAIT_SECONDS, _WAIT_FACTOR = 2.0, 3  # for the others, after an error on this member


class Outcome(NamedTuple):
    graph: Graph | None  # as the loop was asked for its next step
    problem: str | None
    unspoiled: list[Difference]


def _is_plain(act: audit.Act) -> bool:
    """A log may note each entry, and a compressed stream gets a header at each opening."""
    return not (act.is_logging or act.path.endswith(COMPRESSED))


def _copy_store(entry: Entry) -> Store:
    """An array is shared until the set-up uses it, unless it lives in a buffer of the caller's."""
    real = entry.store
    data: dict[type, Any] = {form: form() for form in real.data}
    blocks = real.data[Blocks]
    data[Blocks].update({n: it.copy() if n in blocks.bound else it for n, it in blocks.items()})
    others = {form: dict(kind) for form, kind in real.data.items() if form is not Blocks}
    for kind, items in zip(others, copy_together(list(others.values())), strict=True):
        data[kind].update(items)
    data[Tallies].declared = set(real.data[Tallies].declared)
    step, size = real.find_loop(entry.position).next_step, entry.size
    return dataclasses.replace(
        real,
        data=data,
        left_loop=entry.position,
        history=[*real.history, (step, size, size, 0.0, 0, entry.job.now())],
        **{name: copy.deepcopy(getattr(real, name)) for name in ("loops", "reached", "dropped")},
    )


class _Understudy(Inspector):
    def __init__(self, survey: Survey) -> None:
        self._survey = survey

    def scratch(self, names: Sequence[str]) -> None:
        self._survey.scratch.add(names)


class _Loops(Loops):
    """They leave the core alone, and end the entry where it would compute."""

    on_arrival: Callable[[], None]

    def _open_in_core(self, call: str, level: Level, resumes: bool) -> None:
        checks.agree(self._entry.job, call)
        level.is_running, self._entry.position = True, level.path

    def _iterate(self, level: Level, stop: int) -> Iterator[int]:
        if level.path != self._entry.store.left_loop:
            yield from super()._iterate(level, stop)
            return
        self.on_arrival()
        self._entry.ok, self._entry.unwinding = False, Unwinding("dpm ends a rehearsal")
        raise self._entry.unwinding


class Rehearsal:
    """``setup_seconds`` is what the real one took, and ``may_unwind`` if it may be left early."""

    def __init__(
        self, survey: Survey, enter: Enter, setup_seconds: float, may_unwind: bool
    ) -> None:
        self._may_unwind, self._threads, self._listener = may_unwind, Threads(), audit.listener
        self._enter, self._real = enter, survey.world
        self._patience = max(_LEAST_WAIT_SECONDS, _WAIT_FACTOR * setup_seconds)
        real = survey.world._entry
        comm = mpi_library.wrap(real.job.inner).Dup()
        real.job.note_comms()  # so that a death ends any wait on it
        entry = self._entry = Entry(real.job, _copy_store(real), comm)
        entry.is_rehearsal, entry.is_trial, entry.borrowed = True, real.is_trial, real.borrowed
        entry.arrived, entry.on_use = entry.store.names(), self._copy_for_use
        self._loops = _Loops(entry)
        self._loops.on_arrival = self._arrive
        self._survey = Survey(survey.world._again(entry, self._loops), survey.variables)
        entry.inspector = _Understudy(self._survey)
        self._pristine = {name: block.padded for name, block in entry.data[Blocks].items()}
        self._graph: Graph | None = None
        self._problem: str | None = None
        self.loss: str | None = None  # of saved state, which explains any other problem
        self._stand_ins = StandIns()
        self._destroyed: set[str] = set()  # by the set-up, and not as the function was left
        self._lines: dict[str, messages.Line] = {}  # at which each datum was last used
        self.inputs: set[str] = set()  # the files that the set-up has read
        self._directory = _core.working_directory()

    @property
    def may_use_data(self) -> bool:
        return bool(self._lines) or self._real._entry.store.has_lent_data()

    def _hear(self, act: audit.Act) -> None:
        if self._threads.is_real():
            if self._listener:
                self._listener(act)
        elif act.verb is audit.Verb.READ:
            self.inputs.add(act.name)
        elif act.verb not in audit.READING:
            self._stand_ins.hear(act)

    def _copy_for_use(self, kind: Kind[Any], name: str) -> None:
        for frame in users_frames()[:1]:
            self._lines[f"{kind.noun} {name!r}"] = frame.f_code.co_filename, frame.f_lineno
        if type(kind) is Blocks and kind[name].padded is self._pristine.get(name):
            kind[name] = kind[name].copy()

    def _arrive(self) -> None:
        entry = self._entry
        if changed := self._loops.find_replayed_change():
            self._problem = messages.setup_changes(changed, self._lines.get(changed))
        for kind in entry.store.kinds:
            kind.freeze(entry.job)
        for loadable in entry.loadable:
            loss = loadable.find_loss(entry, entry.store.scratch_paths)
            self.loss = loadable.find_skipped(entry) or loss or self.loss
        for depth in range(len(entry.position)):
            path = entry.position[: depth + 1]
            real, again = (it.store.find_loop(path).steps for it in (self._real._entry, entry))
            if real != again:
                self._problem = messages.other_length(path[-1], real, again)
        if (directory := _core.working_directory()) != self._directory:
            self._problem = messages.other_directory(self._directory, directory)
        self._destroyed = set(self._stand_ins.destroyed)
        self._graph = self._survey.take(users_frames()).match_constants(self._paused).release()
        buffers = {(Blocks.noun, name) for name in entry.data[Blocks].bound}  # which may be freed
        entry.watched = entry.store.checksums(entry.store.names() - buffers)

    def _play(self) -> None:
        entry = self._entry
        self._loops.watch_from_top()
        os.chdir(self._real._entry.files.home or os.curdir)
        try:
            frames.call_again(self._enter, self._survey.world)
            if entry.unwinding:
                raise UsageError(SWALLOWED)
            self._loops.require_resumed()
        except Unwinding as error:
            if error is not entry.unwinding:
                raise
        if not self._problem and (changed := entry.store.find_change(entry.watched)):
            self._problem = messages.cleanup_changes(changed, self._lines.get(changed))

    def _meet(self, has_failed: bool) -> bool:
        """Return False if the others do not come, because they wait for this member."""
        job, request = self._entry.job, self._real._entry.comm.Ibarrier()
        started = time.monotonic()
        while not request.Test():
            waited = time.monotonic() - started
            if has_failed and waited > self._patience:
                return False
            if job.watch():  # another member has given up
                checks.agree(job, "rehearsal()")
            time.sleep(min(waited / 10, 1e-3))
        return True

    def _check_files(self, is_as_first: bool) -> None:
        """Several members may have acted on one file, so all finish each part before the next.

        A set-up that ``is_as_first`` owes nothing to the steps, and may write another time stamp.
        """
        job, stand_ins = self._entry.job, self._stand_ins
        if job.agree("rehearsal(files)", 0, stand_ins.has_heard):
            for act in stand_ins.find_lost():
                is_remade = is_as_first and act.verb is audit.Verb.EMPTY
                if act.path in self._destroyed and not (act.is_logging or is_remade):
                    self._problem = messages.setup_destroys(str(act))
            outputs = self._real._entry.store.outputs
            after_set_up = outputs.remade | outputs.news.remade
            for act, length in stand_ins.find_lengthened():
                if length > after_set_up.get(act.path, length) and _is_plain(act):
                    self._problem = messages.setup_repeats(str(act))
            checks.agree(job, "rehearsal(compared)")
            stand_ins.remove_new()
            checks.agree(job, "rehearsal(removed)")

    def _prepare_undo(self, graph: Graph, constant: Container[int]) -> Undo:
        undo, data = Undo(), self._real._entry.data
        undo.add_process()
        for name in data[Blocks].bound:
            undo.add_memory(data[Blocks][name].padded, self._pristine[name])
        for value in objects_in([[*data[Values].values()], [*data[Attributes].values()]]):
            undo.add(value)
        undo.add_lasting(graph, constant)
        for value in objects_in(self._real._cache, MOST_OBJECTS):
            if value is not self._real._cache:
                undo.add_cached(value)
        return undo

    def run(self, graph: Graph, doubted: list[Difference], constant: Container[int]) -> Outcome:
        """``doubted`` are lasting values that the set-up will have to make again. Collective."""
        real, stand_ins, self._paused = self._real._entry, self._stand_ins, graph
        undo = self._prepare_undo(graph, constant)
        has_failed = False
        has_skipped = real.data[Results] or real.store.has_finished_loop()
        may_repeat_itself = not (has_skipped or real.position[1:] or real.files.is_exposed)
        try:
            unspoiled = [it for it in doubted if not spoil(graph, it)]
            with (
                self._threads.following(),
                muffling.silence(self._threads.is_real),
                muffling.other_figures(),
                audit.listening(self._hear, lambda: True),
            ):
                current.world = self._survey.world
                try:
                    self._play()
                except Exception as error:
                    if real.job.has_lost():
                        raise
                    text = str(error) if is_refusal(error) else None
                    self._problem = text or messages.setup_fails(users_traceback(error))
                    has_failed = True
                if not self._meet(has_failed):
                    real.refuse(str(self._problem))
                self._entry.invalidate()
                self._entry.release(in_step=True)
                if self._may_unwind and (thread := self._threads.find_endless(self._patience)):
                    self._problem = self._problem or messages.endless_thread(thread.name)
            self._check_files(may_repeat_itself and not self.may_use_data)
        finally:
            stand_ins.put_back()
            undo.apply()
            current.world = self._real
            # Without these cycles, the blocks that it has seen go with it, not at a collection.
            self._entry.on_use = None
            del self._loops.on_arrival
        real.note_data()
        return Outcome(self._graph, self._problem, unspoiled)
