"""Deciding, between two steps, whether entering the function again would give the same answer.

The fingerprint of that moment is compared with the one from the loop's opening. Where the set-up
may depend on what the steps have done, it is also compared with that of a rehearsal. A difference
counts only if the rest of the function needs the value.
"""

import contextlib
import datetime
import numbers
import time
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import numpy as np
from dpm._base import mpi_library
from dpm._base.errors import UsageError
from dpm._data.kind import Kind
from dpm._data.kinds.array.blocks import Blocks
from dpm._data.kinds.keep import Attributes
from dpm._data.kinds.once import Results
from dpm._data.kinds.rows.shares import Shares
from dpm._data.store import walk
from dpm._fingerprint import differences, origins
from dpm._fingerprint.calls import variables_of
from dpm._fingerprint.differences import Difference
from dpm._fingerprint.flow import liveness
from dpm._fingerprint.flow.liveness import Pause
from dpm._fingerprint.graph import Graph
from dpm._fingerprint.nodes import Node
from dpm._safety import messages, statements
from dpm._safety.memory import Memory, Notes
from dpm._safety.messages import Found
from dpm._safety.rehearsal import Enter, Outcome, Rehearsal
from dpm._safety.statements import Site
from dpm._safety.survey import Survey, is_within, users_frames
from dpm._world import inspection
from dpm._world.inspection import Occasion
from dpm._world.world import World

_REHEARSAL_SPACING = 16  # the factor between the steps of two that nothing else calls for
_FINE, _DOUBTFUL, _WRONG = 0, 1, 2


def _site_of(frames: list[FrameType]) -> Site:
    return tuple([(frame.f_code, frame.f_lineno) for frame in frames])


def _is_measurement(it: Difference) -> bool:
    value = it.new.value if type(it.new) is Node else it.new
    return isinstance(value, (numbers.Real, datetime.datetime, datetime.timedelta))


def _without_numbers(found: Found, is_meant: Callable[[str], bool]) -> Found:
    return [(it, line) for it, line in found if not (_is_measurement(it) and is_meant(it.path))]


class Inspector(inspection.Inspector):
    """It follows one entry. Without ``enter``, as for a cluster's cell, it cannot rehearse."""

    def __init__(self, world: World, memory: Memory, enter: Enter | None) -> None:
        self._entry, self._memory, self._enter = world._entry, memory, enter
        self.survey = Survey(world, memory.variables)
        self.must_watch = enter is None
        self._entry.on_use = self._note_use
        self._entered_at, self._setup_seconds = time.perf_counter(), 0.0
        self._baseline: Graph | None = None  # while an outermost loop runs
        self._site: Site = ()
        self._notes: Notes
        self._versions: list[object] = []  # of the files that C libraries have created
        self._uses: set[messages.Line] = set()  # of arrays and rows, by the set-up
        self._has_used_values = False
        self._left_behind: list[Difference] = []  # lasting, by code that later entries skip
        self._last_end: Graph | None = None  # of such code

    # ---- Following the function ----

    def follow(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """The function that dpm has called is dpm's own, and calls this one."""
        self._memory = Memory(variables_of(fn, args, kwargs))
        self.survey.variables = self._memory.variables

    def _note_use(self, kind: Kind[Any], name: str) -> None:
        if self.must_watch:
            self._entry.watched.setdefault((kind.noun, name), kind.checksum(name))
        elif type(kind) in (Blocks, Shares):
            self._uses.update((it.f_code.co_filename, it.f_lineno) for it in users_frames()[:1])
        else:
            self._has_used_values, self._entry.on_use = True, None

    def scratch(self, names: Sequence[str]) -> None:
        self.survey.scratch.add(names)
        self._entry.store.fresh_paths.update(names)
        self._entry.store.scratch_paths.update(names)

    def open(self) -> bool:
        self.close()
        entry, store, paused = self._entry, self._entry.store, users_frames()
        self._site = _site_of(paused)
        self._setup_seconds = self._setup_seconds or time.perf_counter() - self._entered_at
        self._notes = self._memory.notes_on(self._site, entry.rank)
        baseline = self.survey.take(paused, self._notes.dead, self._memory.constant_hashes(store))
        self._memory.note_baseline(baseline, store)
        self._forget_overwritten(baseline)
        if self._notes.creations != []:
            self._note_creations(baseline, [Pause(it, it.f_lineno) for it in paused])
        self._baseline = baseline.release()
        return bool(self._enter) and (self._depends_on_data() or self._may_differ())

    def _note_creations(self, graph: Graph, pauses: list[Pause]) -> None:
        found = self._notes.creations = list(statements.find_creations(pauses, graph.functions))
        self._versions = [statements.version_of(it, pauses[0]) for it in found]

    def begin(self) -> None:
        if self._baseline and _site_of(users_frames()) != self._site:  # a variable has the iterator
            self._baseline, self.may_rehearse = None, True
            self.open()
        self._entry.on_use = None

    def _pauses(self, frames: list[FrameType]) -> list[Pause] | None:
        """Return the frames that hold the outermost loop, as they were at its opening."""
        outer = frames[-len(self._site) :] if self._site else []
        if [frame.f_code for frame in outer] != [code for code, _ in self._site]:
            return None
        return [Pause(frame, line) for frame, (_, line) in zip(outer, self._site, strict=True)]

    def close(self) -> None:
        if (baseline := self._baseline) is None:
            return
        self._baseline, self._entry.on_use = None, self._note_use
        if not self.must_watch:
            graph = self.survey.take()
            changed = self._relevant(differences.find(baseline, graph, with_frames=False))
            if changed and (pauses := self._pauses(users_frames())):
                graph = self.survey.take(frame for frame, _ in pauses)
                changed = [it for it, _ in self._needed(graph, changed, pauses)]
            self._leave_behind(changed, graph)

    @contextlib.contextmanager
    def once(self, fn: Any) -> Iterator[None]:
        if self._baseline or self.must_watch:
            yield
            return
        before, uses = self.survey.take().release(), (set(self._uses), self._has_used_values)
        yield
        self.close()
        (self._uses, self._has_used_values), self._entry.on_use = uses, self._note_use
        graph = self.survey.take()
        changed = self._relevant(differences.find(before, graph, with_frames=False))
        timers = liveness.find_timers(graph, changed, fn) if changed else ()
        self._leave_behind([it for it in changed if it.place not in timers], graph)

    def _leave_behind(self, changed: list[Difference], graph: Graph) -> None:
        self._left_behind += changed
        self._last_end = graph.release() if self._left_behind else None

    def _forget_overwritten(self, baseline: Graph) -> None:
        if self._last_end:
            later = {it.slot for it in differences.find(self._last_end, baseline, False)}
            self._left_behind = [it for it in self._left_behind if it.slot not in later]
            self._last_end = None

    # ---- Which differences matter ----

    def _relevant(self, found: list[Difference]) -> list[Difference]:
        return [it for it in found if not self.survey.scratch.covers(it)]

    def _needed(
        self, graph: Graph, found: list[Difference], pauses: list[Pause], is_result: bool = True
    ) -> Found:
        found = [differences.within(graph, it) for it in found]
        views = [block.padded for block in self._entry.data[Blocks].values()]
        lines = liveness.find_needed(graph, found, pauses, views, is_result) if found else {}
        return [(it, lines[it.place]) for it in found if it.place in lines]

    def _find_changes(self, graph: Graph, pauses: list[Pause]) -> Found:
        """Return what the steps have changed and still need."""
        assert self._baseline
        harmless = self._notes.harmless
        found = [it for it in differences.find(self._baseline, graph) if it.path not in harmless]
        if not (found := self._relevant(found)):
            return []
        needed = self._needed(graph, found, pauses)
        places = {it.place for it, _ in needed}
        frames = {id(frame): place for place, (frame, _) in enumerate(pauses)}
        for it in found:
            if it.place not in places:
                harmless.add(it.path)
                self._entry.store.fresh_paths.update([it.path] * it.is_lasting)
                if it.slot[0] in frames and (type(it.old) is not Node or it.old.array):
                    self._notes.dead.add((frames[it.slot[0]], it.path))
        return needed

    def _find_stale_view(self, memory: list[tuple[str, Any]]) -> str | None:
        data = self._entry.data
        if not (cached := [(label, it) for label, it in memory if label.startswith("cached ")]):
            return None
        moving = {f"array {name!r}" for name in data[Blocks].keys() - data[Blocks].bound.keys()}
        moving |= {f"rows {name!r}" for name in data[Shares]}
        for label, array in memory:
            for name, view in cached if label in moving else ():
                if np.may_share_memory(view, array):
                    return messages.stale_view(name[8:-1], label)
        return None

    def _find_outdated(self, graph: Graph) -> str | None:
        """Describe what a resize would outdate, though a resume would not."""
        names = self.survey.scratch.names
        for origin in self._memory.origins:
            if not (is_within(origin.name, names) or origin.name.endswith(tuple(names))):
                return messages.launch_fact(origin)
        return self._find_stale_view(graph.declared.memory)

    def _find_fault(self, frames: list[FrameType], pauses: list[Pause]) -> str | None:
        """Describe what no rehearsal could excuse."""
        notes, loops = self._notes, self.survey.world._loops
        if self.must_watch and (changed := loops.find_replayed_change()):
            return messages.setup_changes(changed, None)
        for creation, version in zip(notes.creations or (), self._versions, strict=False):
            if not (version and pauses and version == statements.version_of(creation, pauses[0])):
                return messages.library_empties(*creation)
        inner = self._memory.notes_on(_site_of(frames), 0) if loops.depth > 1 else notes
        return notes.wrapper or inner.wrapper

    # ---- When to rehearse ----

    def _depends_on_data(self) -> bool:
        """Whether what the set-up does may be different at any step."""
        is_nested = self.survey.world._loops.depth > 1
        uses = (statements.uses_values(*line) for line in self._uses)
        return is_nested or self._has_used_values or any(uses)

    def _may_differ(self) -> bool:
        entry, store = self._entry, self._entry.store
        return bool(
            self._memory.is_changed_by_setup
            or store.data[Blocks].bound
            or store.data[Attributes].bound
            or entry.hooks
            or self._notes.may_differ
            or store.data[Results]
            or any(loop.finished for _, loop in walk(store.loops))
        )

    def _wants_rehearsal(self, occasion: Occasion, has_doubts: bool) -> bool:
        store = self._entry.store
        step = store.find_loop(self._entry.position).next_step
        first = 2 if occasion is Occasion.EARLY else 0  # step 0 often leaves the data as it is
        is_due = step >= store.next_rehearsals.get(self._entry.position, first)
        if self._depends_on_data():
            return is_due or has_doubts or occasion is Occasion.RESIZE
        return (is_due or has_doubts) and self._may_differ()

    def _rehearse(self, graph: Graph, doubted: list[Difference], changes: int) -> Outcome:
        assert self._enter
        constant = {key[0] for key in self._memory.constant_hashes(self._entry.store)}
        constant -= {key[0] for key in graph.hashes if doubted}
        rehearsal = Rehearsal(self.survey, self._enter, changes, self._setup_seconds)
        return rehearsal.run(graph, doubted, constant)

    def _compare_with_rehearsal(self, changes: Found, left: Found) -> str | None:
        """Collective."""
        entry, frames = self._entry, users_frames()
        entry.collect()
        graph = self.survey.take(frames)
        pauses = [Pause(frame, frame.f_lineno) for frame in frames]
        doubted = [differences.within(graph, it) for it, _ in (*changes, *left) if it.is_lasting]
        again, problem, unspoiled = self._rehearse(graph, doubted, 1)
        found = self._relevant(differences.find(again, graph)) if again else []
        slots = {it.slot for it in (*found, *unspoiled)}
        codes = [*(frame.f_code for frame in frames), *(fn.__code__ for fn in graph.functions)]
        timed = set[str]().union(*map(statements.timed_names, codes))
        needed = self._needed(graph, found, pauses, is_result=False)
        needed = _without_numbers(needed, lambda path: path.rpartition(".")[2] in timed)
        if lost := [pair for pair in changes if pair[0].slot in slots or (problem and doubted)]:
            problem = messages.steps_change(lost)
        elif lost := [pair for pair in left if pair[0].slot in slots]:
            problem = messages.skipped_code_changes(lost)
        # What else the set-up measures, such as its memory, differs between any two rehearsals.
        has_numbers = not problem and any(_is_measurement(it) for it, _ in needed)
        if entry.job.agree("rehearsal(again)", 0, has_numbers):
            other = self._rehearse(graph, doubted, 2).graph
            varying = {it.path for it in differences.find(again, other)} if again and other else ()
            needed = _without_numbers(needed, lambda path: path in varying)
        if any(it.is_lasting for it in found):
            self._require_undone(graph, pauses)
        step = entry.store.find_loop(entry.position).next_step
        entry.store.next_rehearsals[entry.position] = step * _REHEARSAL_SPACING
        return problem or (messages.setup_differs(needed) if needed else None)

    def _require_undone(self, graph: Graph, pauses: list[Pause]) -> None:
        """The job cannot go on if the set-up has used up an iterator or the like."""
        now = self.survey.take(frame for frame, _ in pauses)
        found = self._relevant(differences.find(graph, now, with_frames=False))
        if needed := self._needed(now, found, pauses, is_result=False):
            self._entry.refuse(messages.setup_differs(needed))

    # ---- The verdict ----

    def check_start(self) -> None:
        """A call on the launch's communicator would wait for ever for a process that is parked."""
        job, memory = self._entry.job, self._memory
        if not (self._entry.store.history or memory.names_scratch):
            for origin in memory.origins if job.generation or job.process_count > job.size else ():
                if job.generation or origin.kind in (origins.COMM_WORLD, origins.SIZE):
                    raise UsageError(messages.launch_fact(origin))

    def find_problem(self, occasion: Occasion) -> str | None:
        entry, job = self._entry, self._entry.job
        if self._baseline is None:
            return None
        will_resize = occasion is Occasion.RESIZE or self.may_resize or bool(entry.store.schedule)
        pauses = self._pauses(frames := users_frames()) or []
        graph = self.survey.take([frame for frame, _ in pauses], self._notes.dead)
        problem = self._find_fault(frames, pauses)
        problem = problem or (self._find_outdated(graph) if will_resize else None)
        changes = self._find_changes(graph, pauses) if pauses else []
        left = (
            self._needed(graph, self._relevant(self._left_behind), pauses)
            if pauses and self._left_behind
            else []
        )
        is_doubtful = self.may_rehearse and bool(self._enter) and self._wants_rehearsal(occasion, bool(changes or left))
        if changes and not is_doubtful:
            problem = messages.steps_change(changes)
        elif left and not is_doubtful:
            problem = messages.skipped_code_changes(left)
        if occasion is Occasion.RESIZE and entry.have_all_wished and not self.may_rehearse:
            return entry.refuse(problem) if problem else None  # the others hear of it as they leave
        state = job.agree("inspection()", 0, _WRONG if problem else _DOUBTFUL * is_doubtful)
        if state == _DOUBTFUL:
            problem = self._compare_with_rehearsal(changes, left)
            state = job.agree("inspection(rehearsed)", 0, bool(problem))
        if state == _FINE:
            return None
        entry.store.next_rehearsals.clear()
        return next(filter(None, mpi_library.wrap(job.inner).allgather(problem)), None)
