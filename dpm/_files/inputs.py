"""The files that the function reads, on which its answer depends as it does on its arguments."""

import functools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import xxhash
from dpm._base.errors import UsageError
from dpm._files.audit import Act, Verb
from dpm._files.protection import files_at

Place = tuple[tuple[str, int], ...]  # each open phase and running loop, with its next step
Digests = dict[str, str]  # by path

ANY = "*"  # in place of the digest of a file that may change
_MISSING = ""
_MOST_HASHED_BYTES = 32 << 20  # each member may need only its own part of a larger file
_MOST_FILES = 256  # for each member
_TICKS_SECONDS = 0.02  # by which a file's date can be ahead of the coarse clock

_REMEDY = (
    "Put the file back as it was. To be free to edit it, read it in world.once(name, fn). If it "
    'may differ, call world.scratch("{}")'
)


@functools.lru_cache(maxsize=_MOST_FILES)
def _hash(path: str, *version: int) -> str:
    with open(path, "rb") as file:
        return xxhash.xxh3_64_hexdigest(file.read())


def digest(path: str) -> str:
    try:
        with open(path, "rb") as file:  # over NFS, only a new opening sees a change
            it = os.fstat(file.fileno())
        if it.st_size > _MOST_HASHED_BYTES:
            return f"{it.st_size} bytes of {int(it.st_mtime)}"
        return _hash(path, it.st_ino, it.st_size, it.st_ctime_ns)
    except OSError:
        return _MISSING


def _is_newer(path: str, since: float) -> bool:
    return any(it.st_mtime > since + _TICKS_SECONDS for _, it in files_at(path))


def merge(into: Digests, news: Mapping[str, str]) -> None:
    """Hosts may each have a file of their own at one path."""
    into |= {path: it if into.get(path, it) == it else ANY for path, it in news.items()}


def differences(saved: Mapping[str, str]) -> Iterator[str]:
    """A missing file may be on another host. If it is needed, its opening will fail."""
    for path, old in saved.items():
        if old != ANY and digest(path) not in (old, _MISSING):
            yield f"the file {os.path.relpath(path)} differs"


def _describe_change(act: Act) -> str:
    name = os.path.relpath(act.path)
    return f"{act} again, which has changed since the job first read it. {_REMEDY.format(name)}"


class Reading(NamedTuple):
    act: Act
    place: Place | None  # None if later entries skip it
    digest: str


class Inputs:
    """What one entry has read outside its steps. ``is_scratch`` takes a path."""

    def __init__(self, is_scratch: Callable[[str], bool]) -> None:
        self._is_scratch = is_scratch
        self._readings: dict[str, Reading] = {}
        self._outputs: set[str] = set()  # those of them that the job makes itself

    def note_reading(
        self, act: Act, place: Place | None, known: Digests, since: float, is_repeat: bool
    ) -> None:
        """``known`` is from the job's earlier entries, and ``since`` is when it began."""
        path, earlier = act.path, self._readings.get(act.path)
        if earlier:
            self._readings[path] = earlier._replace(place=place) if place == () else earlier
            return
        if len(self._readings) >= _MOST_FILES:
            return
        old, new = known.get(path), digest(path)
        is_changed = old not in (None, ANY) and new not in (old, _MISSING)
        if is_changed and is_repeat and not self._is_scratch(path):
            raise UsageError(_describe_change(act))
        if new == _MISSING or old == ANY or (not old and _is_newer(path, since)):
            self._outputs.add(path)
        self._readings[path] = Reading(act, place, new)

    def note_writing(self, path: str) -> None:
        if path in self._readings:
            self._outputs.add(path)

    def __bool__(self) -> bool:
        return any(it.place is not None for it in self._readings.values())

    def find_changed(self, place: Place) -> Iterator[tuple[Act, bool]]:
        """Give each reading that would now get something else, and whether the job is the cause."""
        for path, it in self._readings.items():
            is_repeated = it.place is not None and place[: len(it.place)] == it.place
            if is_repeated and not self._is_scratch(path) and digest(path) != it.digest:
                yield it.act, path in self._outputs

    def find_edit(self, place: Place) -> str | None:
        edited = (act for act, is_output in self.find_changed(place) if not is_output)
        return next(map(_describe_change, edited), None)

    def news(self, known: Digests) -> Digests:
        found = {
            path: ANY if path in self._outputs or self._is_scratch(path) else it.digest
            for path, it in self._readings.items()
        }
        return {path: it for path, it in found.items() if known.get(path) not in (it, ANY)}


class Step:
    """Finds a file in which the steps keep their state, and which no checkpoint takes back."""

    def __init__(self, is_scratch: Callable[[str], bool]) -> None:
        self._is_scratch = is_scratch
        self._place: Place = ()
        self._firsts: dict[str, Act] = {}  # what this step did first with each file

    def hear(self, act: Act, place: Place) -> None:
        if place != self._place:
            self._place, self._firsts = place, {}
        if act.verb is Verb.READ and not os.path.exists(act.path):
            return
        first = self._firsts.setdefault(act.path, act)
        is_rewritten = first.verb is Verb.READ and act.verb in (Verb.EMPTY, Verb.REPLACE)
        if is_rewritten and not self._is_scratch(act.path):
            raise UsageError(
                f"{act}, which this step has read (line {first.lines[0][1]}). A resume or a "
                "recovery repeats the steps since the save, and they would find their own changes "
                "there. Keep those values in world.state and only write the file, or append to it "
                "by world.open(path). If a repeat does no harm, call "
                f'world.scratch("{os.path.relpath(act.path)}")'
            )
