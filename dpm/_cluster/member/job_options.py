"""The ``schedule=``, ``policy=`` and ``checkpoint=`` of a job that a cluster runs."""

import math
from typing import Any

from dpm import _core
from dpm._base import mpi_library
from dpm._base.stderr import say
from dpm._checkpoint import loading
from dpm._checkpoint.saver import Saver
from dpm._cluster.messages import Call
from dpm._cluster.shipping import Unpacker
from dpm._core import STOP, working_directory
from dpm._data.datum import Datum, by_kind
from dpm._data.kind import Kind, Names
from dpm._data.kinds.array.blocks import Blocks
from dpm._data.kinds.array.declaration import fits, move_into
from dpm._data.kinds.saved_files import PREFIX, Bundles
from dpm._data.kinds.state import Values
from dpm._data.kinds.tally import Tallies
from dpm._files.outputs import Outputs
from dpm._files.protection import now
from dpm._fingerprint import calls
from dpm._policies.adviser import Adviser
from dpm._world.entry import Entry
from dpm._world.loops import Loops, Observer


class _JobSaver(Saver):
    """Saves and restores only the job's part of a store, which also holds the cells' data."""

    def __init__(
        self, job: _core.Job, settings: loading.Settings, values: loading.Values, first_change: int
    ) -> None:
        super().__init__(job, settings, values, certify=lambda: None)
        self._first_change = first_change

    def _select(self, data: list[Datum]) -> list[Datum]:
        entry = self._entry
        # A job reaches all of the state without declaring it.
        lent = entry.borrowed - entry.store.agenda.makers.declared
        unused = {it for it in lent if it[0] != Values.noun}
        tallies, shares = Tallies(), entry.data[Tallies].items()
        tallies.update({name: it for name, it in shares if (Tallies.noun, name) not in unused})
        groups = by_kind(data) | {Tallies.noun: tallies.pack(is_for_move=False)}
        unused |= {(noun, PREFIX + name) for noun, name in unused if noun == Bundles.noun}
        unused.discard((Tallies.noun, ""))
        return [it for noun, own in groups.items() for it in own if (noun, it[2]) not in unused]

    def resume(self) -> None:
        entry, store = self._entry, self._entry.store
        kinds, history, dropped = dict(store.data), store.history[:], store.dropped
        store.data.update({form: form() for form in kinds})
        store.history.clear()
        try:
            super().resume()
        finally:
            loaded = dict(store.data)
            store.data.update(kinds)
            store.history[:0], store.dropped = history, dropped | store.dropped
        if self._resumed:
            self._merge(loaded)
            entry.note_data()

    def _merge(self, loaded: dict[type, Kind[object]]) -> None:
        entry, blocks = self._entry, self._entry.data[Blocks]
        arrays = loaded.pop(Blocks)
        assert isinstance(arrays, Blocks) and self._resumed
        for name in arrays.keys() & blocks.keys():
            if not fits(blocks[name], arrays[name].spec):
                forms = f"was ({arrays[name].spec}), but a cell's is ({blocks[name].spec})"
                raise loading.refuse(self._resumed[0], f"its array {name!r} {forms}")
        for name, block in arrays.items():
            if name in blocks:
                move_into(entry, block, blocks.present(name))
            else:
                blocks[name] = block
        own: Names = {(kind.noun, name) for kind in loaded.values() for name in kind}
        saved = mpi_library.wrap(self._job.inner).allreduce(own, set.union)
        for form, kind in loaded.items():
            for name in (name for noun, name in saved if noun == kind.noun):
                entry.data[form].bound.pop(name, None)
                entry.data[form].pop(name, None)
            entry.data[form].update(kind)

    def update(self, step: int, flags: int) -> None:
        """At an interrupt, save before the job is left."""
        super().update(step, flags)
        if flags & STOP:
            self.save_to_stop()


def _begin_outputs(entry: Entry, checkpoints: loading.Settings | None) -> None:
    """Each job has its own output, but a file that a cell has opened is continued. Collective."""
    old = entry.store.outputs
    own = max(now(), math.nextafter(old.since, math.inf))
    since = entry.job.agree("run()", 0, math.inf if old.has_news else own)
    if has_any_news := since == math.inf:
        since = entry.job.agree("run()", 0, own)
    old.share(entry.job, has_any_news)
    of_cells = {path: job for path, job in old.opened.items() if not job}
    root = str(checkpoints.root) if checkpoints else None
    entry.store.outputs = Outputs(since, working_directory(), root, opened=of_cells)


class JobOptions:
    """One member's, for as long as the job runs."""

    def __init__(self, job: _core.Job, call: Call, unpacker: Unpacker, first_change: int) -> None:
        self._call = call
        self._adviser = Adviser(job, unpacker.unpack(call.policy)) if call.policy else None

        def values() -> dict[str, Any]:
            fn, arguments = unpacker.unpack_call(call.parcel)
            return calls.values_of(fn, *arguments)

        self._saver = call.checkpoints and _JobSaver(job, call.checkpoints, values, first_change)

    def enter(self, entry: Entry, loops: Loops, is_first: bool) -> list[Observer]:
        """Return what must follow the steps, ahead of the cluster's own observers."""
        store, checkpoints = entry.store, self._call.checkpoints
        loops.save_every = checkpoints.every if checkpoints else None
        if is_first:
            store.schedule, store.policy_notes = dict(self._call.schedule), None
            store.past_steps = store.steps_saved = 0
            store.fresh_paths = set()
            _begin_outputs(entry, checkpoints)
        if self._adviser:
            self._adviser.enter(entry, loops)
        if self._saver:
            self._saver.enter(entry)
            if is_first:
                self._saver.resume()
        return [it for it in (self._adviser, self._saver) if it]

    def leave(self) -> None:
        """All members have left the job's function. Collective."""
        if self._saver:
            self._saver.leave()


def end(entry: Entry, loops: Loops, has_finished: bool) -> None:
    if has_finished and entry.rank == 0 and (text := entry.store.describe_unfired()):
        say(text)
    entry.job.pace_saves(0)
    entry.store.schedule, entry.explain_mismatch, loops.save_every = {}, None, None
