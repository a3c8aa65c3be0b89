"""Writing a large checkpoint from a copy, while the job computes.

No thread here calls MPI. Each member's thread writes its files and then a receipt, and rank 0's
commits the draft once all receipts are there. So the checkpoint counts even if a step takes hours.
"""

import contextlib
import json
import queue
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from dpm import _core
from dpm._base import free_memory, mpi_library
from dpm._checkpoint import folder, saving
from dpm._checkpoint.saving import Draft, Written
from dpm._protocols.rollup import rollup
from dpm._world.job import count_neighbours

LEAST_BYTES = 1 << 24  # of some member; less is written sooner than it is worth a thread
_LOOK_SECONDS = 0.05


def _copy(job: _core.Job, draft: Draft) -> dict[str, Any] | None:
    """Return None if memory is short. The largest member's size stands for all on this host."""
    if not free_memory.can_spare(draft.most_bytes * count_neighbours(job, has_parked=False)):
        return None
    with contextlib.suppress(MemoryError):
        return {
            name: content if isinstance(content, bytes) else np.array(content, order="C")
            for name, content in draft.contents.items()
        }
    return None


class Writing:
    """One member's part. The callbacks run in its thread."""

    def __init__(
        self,
        job: _core.Job,
        draft: Draft,
        on_commit: Callable[[], None],
        on_failure: Callable[[], None],
    ) -> None:
        self._job, self._rank, self._size = job, job.rank, job.size
        self._on_commit, self._on_failure = on_commit, on_failure
        self._own: Written = OSError("the writing was cut short")
        self._has_written = threading.Event()
        self._told = queue.SimpleQueue[list[Written]]()  # in place of the receipts
        self._outcome: Path | OSError = self._own
        copies = _copy(job, draft)
        self._draft = draft._replace(contents=draft.contents if copies is None else copies)
        self._thread = threading.Thread(target=self._run, name="dpm checkpoint", daemon=True)
        self._thread.start()
        if copies is None:
            self._has_written.wait()

    def _run(self) -> None:
        draft = self._draft
        try:
            self._own = saving.write_own(draft)
            if not isinstance(self._own, OSError):
                with contextlib.suppress(OSError):  # then the checkpoint waits for ``finish``
                    folder.receipt(draft.path, self._rank).write_text(json.dumps(self._own))
        finally:
            draft.contents.clear()
            self._has_written.set()
        if isinstance(self._own, OSError):
            self._on_failure()
        if self._rank == 0:
            self._outcome = saving.commit(draft, self._await_all())
            if not isinstance(self._outcome, OSError):
                self._on_commit()
            elif not isinstance(self._own, OSError):
                self._on_failure()

    def _await_all(self) -> list[Written]:
        written: list[Written] = []
        while len(written) < self._size:
            with contextlib.suppress(OSError, ValueError):  # it may not all be there yet
                # NFS would remember for a minute that a name was missing, but lists anew.
                present = set(self._draft.path.iterdir())
                while (path := folder.receipt(self._draft.path, len(written))) in present:
                    written.append(json.loads(path.read_bytes()))
            if len(written) < self._size:
                with contextlib.suppress(queue.Empty):
                    return self._told.get(timeout=_LOOK_SECONDS)
        return written

    def finish(self) -> Path | OSError | None:
        """Wait until it is whole or has failed, and return which on rank 0. Collective."""
        self._has_written.wait()
        self._told.put(rollup(self._own, mpi_library.wrap(self._job.inner)))
        self._thread.join()
        return self._outcome if self._rank == 0 else None

    def abandon(self) -> Path | OSError | None:
        """A member has died, and may never write its part. Returns what ``finish`` does."""
        self._told.put([OSError("a member has died")])
        self._thread.join()
        return self._outcome if self._rank == 0 else None
