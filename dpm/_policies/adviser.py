"""Follows the loops on every member, and has rank 0 consult the user's own policy."""

from dpm import _core
from dpm._base import checks, mpi_library
from dpm._core import ENTER_AGAIN
from dpm._data.history import Change
from dpm._policies.consultant import PAUSES, Consultant
from dpm._policies.notes import Notes
from dpm._policies.progress import Policy
from dpm._world.entry import Entry
from dpm._world.loops import Loops


class Adviser:
    def __init__(self, job: _core.Job, policy: Policy) -> None:
        self._job, self._policy = job, policy
        self._consultant: Consultant | None = None

    def enter(self, entry: Entry, loops: Loops) -> None:
        self._entry, self._entered_at, self._consultant = entry, self._job.now(), None

    def open(self, name: str, step: int, count: int | None, change: Change | None) -> None:
        job, store = self._job, self._entry.store
        if job.rank != 0:
            return
        if self._consultant is None:  # only now has the store been filled
            notes = store.policy_notes = store.policy_notes or Notes(self._entered_at, job.size)
            self._consultant = Consultant(self._policy, notes, self._entry.steering)
            pauses = [Change(*each).pause for each in store.history[-PAUSES:]]
            self._consultant.resume(job.size, job.now(), pauses)
            notes.slots = max(notes.slots, job.size, sum(slots for _, slots in job.hosts()))
        self._consultant.open(name, step, count, job.now())

    def update(self, step: int, flags: int) -> None:
        job, store = self._job, self._entry.store
        if flags & ENTER_AGAIN:  # any member may be rank 0 after the change
            checks.agree(job, "policy()")
            store.policy_notes = mpi_library.wrap(job.inner).bcast(store.policy_notes)
        elif self._consultant:
            self._consultant.notes.size_limit = job.size_limit
            self._consultant.update(step, job.now())

    def close(self, step: int, resumes: bool) -> None:
        """A loop's last steps are not timed, and nothing is asked between loops."""
