"""What an entry's code before its loop has done, and so when that code must be rehearsed."""

from typing import Any

from dpm._base import mpi_library
from dpm._data.kind import Checksums, Kind
from dpm._data.kinds.array.blocks import Blocks
from dpm._data.kinds.keep import Attributes
from dpm._data.kinds.once import Results
from dpm._data.kinds.rows.shares import Shares
from dpm._data.kinds.saved import UNSAVED
from dpm._fingerprint import graph
from dpm._safety import statements
from dpm._safety.messages import Line
from dpm._safety.survey import users_frames
from dpm._world.entry import Entry
from dpm._world.inspection import Occasion


class SetUp:
    def __init__(self, entry: Entry) -> None:
        self._entry = entry
        self.lines: set[Line] = set()  # that have used arrays or rows
        self.has_used_values = False  # of other declared data
        self.is_suspect = False  # for a reason that only the inspector knows
        self._first_bound: Checksums = {}

    def note_use(self, kind: Kind[Any], name: str) -> None:
        if type(kind) in (Blocks, Shares):
            self.lines.update((it.f_code.co_filename, it.f_lineno) for it in users_frames()[:1])
        else:
            self.has_used_values, self._entry.on_use = True, None

    def depends_on_data(self) -> bool:
        """Whether what it does may be different at any step."""
        return self.has_used_values or any(statements.uses_values(*it) for it in self.lines)

    def may_differ(self) -> bool:
        """Whether a later entry's may do something else than this one has."""
        entry, data = self._entry, self._entry.data
        return bool(
            self.is_suspect
            or entry.store.has_lent_data()
            or data[Results]
            or entry.hooks
            or entry.files.is_touched
            or entry.store.has_finished_loop()
        )

    def _checksum_bound(self) -> Checksums:
        """The set-up can read buffers and kept attributes without dpm hearing of it."""
        kept = self._entry.data[Attributes]
        others = (kind for kind in self._entry.store.kinds if kind.is_lent and kind is not kept)
        found = {(kind.noun, name): kind.checksum(name) for kind in others for name in kind.bound}
        for name in kept.bound:
            kept.read(name)
            found |= {(name, key): graph.checksum(it) for key, it in kept[name].items()}
        return found

    def end(self, loop: str) -> None:
        self._first_bound = {} if loop in self._entry.store.rehearsed else self._checksum_bound()

    def is_rehearsal_due(self, occasion: Occasion, may_vary: bool) -> bool:
        """``may_vary`` is for a set-up that depends on the step in some other way than by data."""
        store, position = self._entry.store, self._entry.position
        if occasion is Occasion.EARLY and store.find_loop(position).next_step < 2:
            return False  # step 0 often leaves the data as it is
        is_first = position[-1] not in store.rehearsed
        if may_vary or self.depends_on_data():
            return is_first or occasion is not Occasion.EARLY
        return is_first and self.may_differ()

    def note_rehearsal(self) -> None:
        """It has shown nothing of data that the steps have yet to change. Collective."""
        entry, now = self._entry, self._checksum_bound() if self._first_bound else {}
        same = {key for key, it in self._first_bound.items() if it in (now.get(key), UNSAVED)}
        self._first_bound |= {k: now[k] for k in now if self._first_bound.get(k) == UNSAVED}
        if not mpi_library.wrap(entry.job.inner).allreduce(same, set.intersection):
            entry.store.rehearsed.add(entry.position[-1])
