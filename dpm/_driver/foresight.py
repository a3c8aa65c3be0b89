"""Seeing a resize of large data come, so that the processes can make room before the pause."""

import pickle
from collections.abc import Callable

from dpm import _core
from dpm._core import ENTER_AGAIN, FORESEE
from dpm._data import staying
from dpm._data.history import Change
from dpm._data.kinds.array.blocks import Blocks
from dpm._data.room import Pieces, Room, count_needs, outline
from dpm._world.entry import Entry
from dpm._world.job import count_neighbours
from dpm._world.loops import Loops

_LEAST_BYTES = 1 << 24  # of a member; less is not worth a delay
_BYTES_PER_SECOND = 2e8  # at which room is made, at worst
_FLAG_STEPS = 4  # until a flag has surely arrived
_SLOW_STEP_SECONDS = 0.5  # within which the room will be made anyway


class Foresight:
    """One for each process. It observes a member's loops."""

    def __init__(self, job: _core.Job, on_imports: Callable[[list[str]], None]) -> None:
        self._job, self._on_imports = job, on_imports
        self._room: Room | None = None
        self._loop = ""

    def heed_forecast(self) -> None:
        if not (pickled := self._job.take_forecast()):
            return
        if isinstance(forecast := pickle.loads(pickled), list):
            self._on_imports(forecast)
        else:
            self.take_room()
            arrays, size = forecast
            if self._job.size < size and (rank := self._job.rank) >= 0:
                for name, block in self._store.data[Blocks].items():
                    if staying.find_part(block, size, rank) is not None:
                        arrays.pop(name, None)
            self._room = Room(arrays, size, count_neighbours(self._job, has_parked=True))

    def take_room(self) -> Pieces:
        room, self._room = self._room, None
        return room.take(self._job.size) if room else {}

    def enter(self, entry: Entry, loops: Loops) -> None:
        self._store, self._loops = entry.store, loops

    def open(self, name: str, step: int, count: int | None, change: Change | None) -> None:
        self._loop, self._foreseen = name, 0
        self._held_bytes: int | None = None  # counted later, so as not to lengthen the pause

    def update(self, step: int, flags: int) -> None:
        if flags & ENTER_AGAIN:
            return
        if self._held_bytes is None:
            needs = count_needs(outline(self._store.data[Blocks]), self._job.size)
            self._held_bytes = sum(needs.values())
            if self._held_bytes >= _LEAST_BYTES:
                self._job.hold_changes()
        if self._held_bytes >= _LEAST_BYTES:
            self._look_ahead(step, flags)

    def close(self, step: int, resumes: bool) -> None:
        pass

    def _announce(self, size: int) -> None:
        """Collective."""
        if size != self._foreseen:
            self._foreseen = size
            self._job.forecast(size, pickle.dumps((outline(self._store.data[Blocks]), size)))
            self.heed_forecast()

    def _look_ahead(self, step: int, flags: int) -> None:
        job, step_seconds = self._job, self._loops.mean_step_seconds() or 0.0
        if size := job.held_size:
            self._announce(size)
            is_busy = self._room and not self._room.is_ready.is_set()
            is_busy = is_busy and step_seconds < _SLOW_STEP_SECONDS
            if not job.agree("resize(room)", 0, bool(is_busy)):
                job.release_change()
            return
        schedule = self._store.schedule
        coming = [(at, size) for (name, at), size in schedule.items() if name == self._loop]
        at, size = min((it for it in coming if it[0] > step), default=(0, job.size))
        if size in (job.size, self._foreseen):
            return
        if flags & FORESEE:
            self._announce(size)
        elif job.rank == 0:
            needed_seconds = (self._held_bytes or 0) * job.size / size / _BYTES_PER_SECOND
            if (at - step - _FLAG_STEPS) * step_seconds < needed_seconds:
                job.raise_flags(FORESEE)
