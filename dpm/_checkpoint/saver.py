"""When a run saves, and how it resumes."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from dpm import _core
from dpm._base.errors import Error, refusal
from dpm._base.stderr import say
from dpm._checkpoint import loading, saving
from dpm._checkpoint.identity import Identity
from dpm._data.history import Change
from dpm._data.store import Names
from dpm._world.entry import Entry
from dpm._world.loops import LEAVING, SAVE, SAVE_AND_STOP

STOPPED_STATUS = 75  # EX_TEMPFAIL: not finished, try again
_INTERVAL_SECONDS = 300.0
_MOST_SHARE = 0.05  # of the run's time; slower saves lengthen the interval


class Settings(NamedTuple):
    root: Path
    every: int | None
    identity: Identity


class Saver:
    """An observer of the loops. ``certify`` raises unless the members' data can be trusted."""

    def __init__(self, job: _core.Job, settings: Settings, certify: Callable[[], None]) -> None:
        self._job = job
        self._settings = settings
        self._certify = certify
        self._loop = ""
        self._resumed: tuple[Path, Names] | None = None  # until its loop has opened

    def enter(self, entry: Entry) -> None:
        self._entry = entry

    def resume(self) -> None:
        entry, settings = self._entry, self._settings
        store = entry.store
        store.paused_at = self._job.agree("resume()", 0, self._job.now())
        store.next_save = store.paused_at + _INTERVAL_SECONDS
        if loaded := loading.load(self._job, store, settings.root, settings.identity):
            store.record_change(loaded.old_size, entry.size, self._job.now(), loaded.bytes_read)
            self._resumed = loaded.path, store.names()
            entry.explain_mismatch = lambda text: loading.refuse(loaded.path, text)

    def open(self, name: str, step: int, count: int | None, change: Change | None) -> None:
        self._loop, store, every = name, self._entry.store, self._settings.every
        if every and store.count_steps() - store.steps_saved >= every:  # in short loops
            store.owes_save = True
        if self._resumed is None:
            return
        (path, saved), self._resumed, self._entry.explain_mismatch = self._resumed, None, None
        strict = {kind.noun for kind in store.kinds if kind.must_be_saved}
        for noun, extra in sorted(store.names() - saved):
            if noun in strict:
                raise loading.refuse(path, f"it has no {noun} {extra!r}")
        if count is not None and count < step:
            raise loading.refuse(path, f"it is at step {step}, but loop {name!r} has only {count}")
        if self._entry.rank == 0:
            say(f"resuming from {path}, at step {step}")

    def update(self, step: int, flags: int) -> None:
        job, store = self._job, self._entry.store
        store.owes_save |= bool(flags & SAVE)
        if flags & SAVE_AND_STOP or (store.owes_save and not flags & LEAVING):
            store.owes_save = False
            self._save(step, then_stop=bool(flags & SAVE_AND_STOP))
        elif not self._settings.every and job.rank == 0 and job.now() > store.next_save:
            job.raise_flags(SAVE)

    def close(self, step: int, resumes: bool) -> None:
        pass

    def _save(self, step: int, then_stop: bool) -> None:
        job, store, settings = self._job, self._entry.store, self._settings
        started = job.now()
        summaries = self._entry.prepare_to_save("checkpoint")
        self._certify()
        outcome = saving.save(
            job, store.at(self._loop), summaries, settings.root, settings.identity
        )
        now = job.now()
        store.steps_saved = store.count_steps()
        store.next_save = now + max(_INTERVAL_SECONDS, (now - started) / _MOST_SHARE)
        if isinstance(outcome, Path):
            if then_stop and job.rank == 0:
                say(f"saved step {step} in {outcome} and stopped, as asked")
            if then_stop:
                raise refusal(SystemExit(STOPPED_STATUS))
            return
        problem = f"the checkpoint of step {step} was not written ({outcome}); earlier ones stand"
        if then_stop:
            raise refusal(Error(f"a signal stopped the job, but {problem}"))
        if job.rank == 0:
            warnings.warn(f"dpm: {problem}", RuntimeWarning, stacklevel=4)
