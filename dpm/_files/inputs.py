"""The files that the function reads, on which its answer depends as it does on its arguments."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import xxhash
from dpm._base.errors import UsageError
from dpm._files.audit import Act

Place = tuple[tuple[str, int], ...]  # each open phase and running loop, with its next step
Digests = dict[str, str]  # by the name that the file was opened by, which may be a link's

ANY = "*"  # in place of the digest of a file that may change
_MISSING = ""
_MOST_HASHED_BYTES = 32 << 20  # each member may need only its own part of a larger file
_TICKS_SECONDS = 0.02  # by which a file's date can be ahead of the coarse clock

_hashes: dict[str, tuple[tuple[int, ...], str]] = {}  # by path, with the version that was hashed


def digest(path: str) -> str:
    """A path that ends in a slash stands for the names in that folder."""
    try:
        if path.endswith(os.sep):
            names = sorted(it for it in os.listdir(path) if not it.startswith("."))
            return xxhash.xxh3_64_hexdigest(ascii(names).encode())
        with open(path, "rb") as file:  # over NFS, only a new opening sees a change
            it = os.fstat(file.fileno())
            if it.st_size > _MOST_HASHED_BYTES:
                return f"{it.st_size} bytes of {it.st_mtime_ns}"
            version = it.st_ino, it.st_size, it.st_ctime_ns
            if path not in _hashes or _hashes[path][0] != version:
                _hashes[path] = version, xxhash.xxh3_64_hexdigest(file.read())
        return _hashes[path][1]
    except OSError:
        return _MISSING


def fresh_digest(path: str) -> str:
    """A write through a memory map may leave the file's dates as they are."""
    _hashes.pop(path, None)
    return digest(path)


def date(path: str) -> float:
    with contextlib.suppress(OSError):
        return os.path.getmtime(path)
    return 0.0


def is_newer(path: str, than: float) -> bool:
    return date(path) > than + _TICKS_SECONDS


def merge(into: Digests, news: Mapping[str, str]) -> None:
    """Hosts may each have a file of their own at one path."""
    into |= {path: it if into.get(path, it) == it else ANY for path, it in news.items()}


def differences(saved: Mapping[str, str]) -> Iterator[str]:
    """A file that is missing may be on another host, or no longer needed."""
    for path, old in saved.items():
        if old not in (ANY, _MISSING) and digest(path) not in (old, _MISSING):
            noun = "list of files in" if path.endswith(os.sep) else "file"
            yield f"the {noun} {os.path.relpath(path)} differs"


def _describe_change(act: Act) -> str:
    return (
        f"{act} again, which is no longer as the job first found it. Put it back as it was. To be "
        "free to change it, read it in world.once(name, fn), and call "
        f'world.scratch("{os.path.relpath(act.name)}")'
    )


class Reading(NamedTuple):
    act: Act
    place: Place | None  # None if later entries skip it
    digest: str


class Changes(NamedTuple):
    """Of the files that the set-up would read again."""

    edit: str | None  # describes one that another program has changed
    has_output: bool  # whether the job itself has written one


class Inputs:
    """What one entry has read outside its steps, in a job that began at ``since``."""

    def __init__(self, is_scratch: Callable[[str], bool], since: Callable[[], float]) -> None:
        self._is_scratch, self._since = is_scratch, since
        self._readings: dict[str, Reading] = {}
        self._paths: set[str] = set()  # their real ones
        self._outputs: set[str] = set()  # those of them that the job may write
        self._accepted: Digests = {}  # in place of the first ones

    def note_reading(self, act: Act, place: Place | None, known: Digests, is_repeat: bool) -> None:
        """``known`` is from the job's earlier entries."""
        if (name := act.name).endswith(".py") and act.is_copying:  # its code is compared anyway
            return
        if earlier := self._readings.get(name):
            self._readings[name] = earlier._replace(place=place) if place == () else earlier
            return
        old, new = known.get(name), digest(name)
        if is_repeat and old not in (None, ANY, new) and not self._is_scratch(name):
            raise UsageError(_describe_change(act))
        is_jobs = old is None and is_newer(name, self._since())
        if is_jobs and not is_repeat:
            self._accepted[name] = ANY
        if is_jobs or new == _MISSING or old == ANY:
            self._outputs.add(act.path)
        self._readings[name] = Reading(act, place, new)
        self._paths.add(act.path)

    def note_writing(self, path: str) -> None:
        if path in self._paths:
            self._outputs.add(path)

    def __bool__(self) -> bool:
        return any(it.place is not None for it in self._readings.values())

    def find_changes(self, place: Place) -> Changes:
        edit, has_output = None, False
        for name, it in self._readings.items():
            is_repeated = it.place is not None and place[: len(it.place)] == it.place
            if is_repeated and not self._is_scratch(name) and digest(name) != it.digest:
                if it.act.path in self._outputs:
                    has_output = True
                else:
                    edit = edit or _describe_change(it.act)
        return Changes(edit, has_output)

    def accept(self, names: Iterable[str], may_differ: bool) -> None:
        """A rehearsal has read those to no ill effect. With ``may_differ`` no content has any."""
        last = {name: it.digest for name, it in self._readings.items()} | self._accepted
        for name in names:
            if (new := digest(name)) != last.get(name):
                self._accepted[name] = last[name] = ANY if may_differ else new

    def find_stranger(self, known: Digests, saved_at: float, restored_at: float) -> str | None:
        """Describe a file that has come or gone since the save, for a set-up that looks."""
        for name, it in self._readings.items():
            is_new = name not in known and saved_at < date(name) <= restored_at
            if is_new and it.place is not None and not self._is_scratch(name):
                return (
                    f"{it.act}, which has appeared since the save. The function is entered again "
                    "as if at its first step, so remove that file, or read it in init= or in "
                    'world.once(name, fn). If it is a new input, pass resume="changed"'
                )
        for name, old in known.items():
            is_shared = name.startswith(os.getcwd()) and old not in (ANY, _MISSING)
            if is_shared and not (os.path.exists(name) or self._is_scratch(name)):
                return (
                    f"the function looks for files, and {os.path.relpath(name)} has gone since the "
                    'job read it. Put it back, or pass resume="changed"'
                )
        return None

    def news(self, known: Digests) -> Digests:
        found = {name: it.digest for name, it in self._readings.items() if name not in known}
        found |= self._accepted | dict.fromkeys(filter(self._is_scratch, self._readings), ANY)
        return {name: it for name, it in found.items() if known.get(name) not in (it, ANY)}
