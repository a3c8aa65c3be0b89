"""The files that the steps of a job with saves read, and that repeated steps must find again."""

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from dpm import _core
from dpm._base import mpi_library
from dpm._base.errors import UsageError
from dpm._core import working_directory
from dpm._files.audit import DESTRUCTIVE, READING, Act, Verb, alone
from dpm._files.inputs import ANY, Digests, Place, date, digest, fresh_digest, is_newer
from dpm._files.outputs import Outputs
from dpm._files.protection import versions_at
from dpm._files.uses import is_only_written

_KEEP_IN_STATE = "Keep those values in world.state and only write the file"
_MOST_WRITES, _MOST_WRITTEN = 4, 10_000  # the latest of each file, and the latest files


class Access(NamedTuple):
    act: Act
    place: Place
    time: float  # by the job's clock
    version: tuple[int, ...]  # of the file that it found
    is_input: bool = False  # whether that is older than the job

    def follows(self, other: "Access") -> bool:
        """Clocks drift, and files are dated coarsely, so both have to say so."""
        return self.time > other.time and self.version == other.version


class Carried(NamedTuple):
    """A file that a step has read as an earlier step left it."""

    name: str
    lines: tuple[int, ...]
    is_lasting: bool  # or else another program may make it anew for each step


def _version(path: str) -> tuple[int, ...]:
    with contextlib.suppress(OSError):
        it = os.stat(path)
        return it.st_ino, it.st_size, it.st_mtime_ns
    return ()


def _content(path: str) -> tuple[str, int]:
    """SQLite may write to a log beside its database."""
    return fresh_digest(path), sum(it[0] for it in versions_at(f"{path}-wal").values())


def _describe(problem: str, remedy: str, name: str) -> str:
    return (
        f"{problem}. A resume or a recovery repeats the steps since the save, and they would not "
        f"find it as they did. {remedy}. If a repeat does no harm, call "
        f'world.scratch("{os.path.relpath(name)}")'
    )


class Steps:
    """Notes their inputs, and finds a file in which they keep state that no checkpoint holds."""

    def __init__(self, job: _core.Job, is_scratch: Callable[[str], bool]) -> None:
        self._job, self._is_scratch = job, is_scratch
        self._clock_offset = 0.0
        self._inputs: Digests = {}
        self._listed: set[str] = set()  # the folders in which the function has looked for files
        self._carried: dict[str, Carried] = {}
        self._reads: dict[str, Access] = {}  # of which the other members have yet to hear
        self._writes: dict[str, tuple[Access, ...]] = {}  # the first in each step
        self._held: dict[str, tuple[Act, tuple[str, int]]] = {}  # with the content at first

    def set_clock(self) -> None:
        """The job does not tell other threads the time while it is in use."""
        self._clock_offset = self._job.now() - time.monotonic()

    def _now(self) -> float:
        return time.monotonic() + self._clock_offset

    def note_listing(self, folder: str) -> None:
        if folder != working_directory():  # where logs and checkpoints appear
            self._listed.add(folder)

    def hold(self, act: Act, outputs: Outputs) -> None:
        """The steps can read and write that file, and dpm will hear of neither."""
        if act.path in self._held or self._is_scratch(act.name):
            return
        if act.verb is Verb.QUERY or not is_only_written(*act.lines[0]):
            self._held[act.path] = act, _content(act.path)
            self._note_input(act.name, outputs)

    def hear(self, act: Act, place: Place, outputs: Outputs) -> None:
        if act.path.endswith(".py") or self._is_scratch(act.name):  # code is compared as code
            return
        writes = self._writes.get(act.path, ())
        is_written = bool(writes) and writes[-1].place == place
        if act.verb not in READING:
            if problem := self._find_harm(act, is_written):
                raise UsageError(problem)
            if not is_written:
                self._note_write(Access(act, place, self._now(), _version(act.path)))
            self._forget_content(act, outputs)
        elif is_written or act.is_copying:
            pass
        elif act.verb is Verb.QUERY:
            self.hold(act, outputs)
        elif version := _version(act.path):
            is_input = self._note_input(act.name, outputs) and date(act.path) < outputs.input_date
            read = self._reads[act.path] = Access(act, place, self._now(), version, is_input)
            self._carry(read, writes)
            if os.path.dirname(act.path) in self._listed:
                self._note_folder(os.path.dirname(act.path) + os.sep, outputs)

    # ---- Inputs ----

    def _note_input(self, name: str, outputs: Outputs) -> bool:
        """A file that changes under the running job steers it, or is its own, and so is none."""
        old = self._inputs.get(name) or outputs.read_in_steps.get(name)
        if old != ANY and (old or not is_newer(name, outputs.input_date)):
            new = digest(name)
            self._set_digest(name, new if old in (None, new) else ANY, outputs)
        return self._inputs.get(name, ANY) != ANY

    def _note_folder(self, name: str, outputs: Outputs) -> None:
        if name not in self._inputs and not self._note_input(name, outputs):
            self._set_digest(name, ANY, outputs)

    def _set_digest(self, name: str, new: str, outputs: Outputs) -> None:
        self._inputs[name] = new
        if outputs.read_in_steps.get(name) != new:
            outputs.news.read_in_steps[name] = new

    def _forget_content(self, act: Act, outputs: Outputs) -> None:
        name = self._carried[act.path].name if act.path in self._carried else act.name
        if name in self._inputs:
            self._set_digest(name, ANY, outputs)
        if act.verb is Verb.REMOVE:
            self._carried.pop(act.path, None)

    # ---- State in files ----

    def _note_write(self, write: Access) -> None:
        path = write.act.path
        self._writes[path] = (*self._writes.pop(path, ()), write)[-_MOST_WRITES:]
        if len(self._writes) > _MOST_WRITTEN:
            del self._writes[next(iter(self._writes))]

    def has_begun_anew(self, path: str, place: Place) -> bool:
        """Whether the first thing that the step there did to that file was to destroy it."""
        last = self._writes.get(path, ())[-1:]
        return any(it.place == place and it.act.verb in DESTRUCTIVE for it in last)

    def _carry(self, read: Access, earlier: Sequence[Access]) -> None:
        act, known = read.act, self._carried.get(read.act.path)
        lines = dict.fromkeys([*(known.lines if known else ()), act.lines[0][1]])
        is_left = bool(earlier) and earlier[-1].act.verb is not Verb.REMOVE
        self._carried[act.path] = Carried(act.name, tuple(lines), read.is_input or is_left)

    def _find_harm(self, act: Act, is_written: bool) -> str | None:
        name, lines, is_lasting = self._carried.get(act.path, (act.name, (), False))
        if self._is_scratch(name):
            return None
        if lines and act.verb in (Verb.EMPTY, Verb.REPLACE):
            remedy = f"{_KEEP_IN_STATE}, or append to it by world.open(path)"
            return _describe(f"{act}, which the steps read (line {lines[0]})", remedy, name)
        if act.verb is Verb.UPDATE and not is_written and versions_at(act.path):
            filename, line = act.lines[0]  # which may have read a header
            if set(lines) - {line} or not is_only_written(filename, line):
                remedy = f'{_KEEP_IN_STATE}, or open it with the mode "r" if they only read it'
                return _describe(f"{act} in place, and the steps may read it", remedy, name)
        if is_lasting and act.verb is Verb.REMOVE:
            problem = f"{act} or rename it, and it is an input of the steps (line {lines[0]})"
            return _describe(problem, "Do that after the loop", name)
        return None

    def _judge(self, read: Access, logs: Sequence[Sequence[Access]]) -> str | None:
        """``logs`` has each member's writes of the file that one of them has read."""
        if any(len(it) == _MOST_WRITES and it[0].time > read.time for it in logs):
            return None  # a write in the same step may have been forgotten
        writes = sorted((it for log in logs for it in log), key=lambda it: it.time)
        if any(it.place == read.place and not it.follows(read) for it in writes):
            return None
        self._carry(read, [it for it in writes if it.time < read.time])
        if write := next((it for it in writes if it.follows(read)), None):
            problem = self._find_harm(write.act, is_written=False)
            if write.act.verb is Verb.REMOVE:
                del self._carried[read.act.path]
            return problem
        return None

    def _compare_members(self) -> str | None:
        """One member may read what another writes. Collective."""
        self.set_clock()
        with alone():
            job, own, self._reads = self._job, self._reads, {}
        if job.size == 1 or not job.agree("inspection(files)", 0, bool(own)):
            return None
        comm = mpi_library.wrap(job.inner)
        reads = [it for each in comm.allgather(list(own.values())) for it in each]
        with alone():
            paths = self._writes.keys() & {it.act.path for it in reads}
            written = {path: self._writes[path] for path in paths}
        logs: dict[str, list[Sequence[Access]]] = {}
        for each in comm.allgather(written):
            for path, log in each.items():
                logs.setdefault(path, []).append(log)
        problems = (self._judge(it, logs.get(it.act.path, ())) for it in reads)
        with alone():
            return next(filter(None, problems), None)

    def find_problem(self, outputs: Outputs, flush: Callable[[list[str]], object]) -> str | None:
        """Collective."""
        problem = self._compare_members()
        return self._compare_content(outputs, flush) or problem

    @alone()
    def _compare_content(
        self, outputs: Outputs, flush: Callable[[list[str]], object]
    ) -> str | None:
        for name in self._inputs.keys() & {folder + os.sep for folder in self._listed}:
            self._note_input(name, outputs)
        flush(list(self._held))
        for path, (act, content) in self._held.items():
            if not self._is_scratch(act.name) and _content(path) != content:
                filename, line = act.lines[0]
                found = f"the steps have changed {os.path.relpath(path)} in place"
                found += f", which line {line} of {filename} opens for reading too"
                return _describe(found, f"{_KEEP_IN_STATE} after the loop", act.name)
        return None
