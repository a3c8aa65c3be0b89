"""``world.keep_files``: a library's restart files, held in the members' memory.

The bytes of all files in turn are one array, of which each member has a block.
"""

import json
import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from dpm import _core
from dpm._base import checks, mpi_library
from dpm._base.errors import UsageError
from dpm._data import datum, packing
from dpm._data.datum import Datum
from dpm._data.kind import Scope
from dpm._data.kinds.array import spec, split
from dpm._data.kinds.saved import UNSAVED, Loadable
from dpm._files import shared_folder
from numpy.typing import NDArray

PREFIX = "files of "  # of a datum's name, since a manifest lists it among the arrays
_TICK_SECONDS = 2.0  # of the coarsest time stamp in use, which is that of zip files
_WINDOW_BYTES = 1 << 20


class File(NamedTuple):
    path: str  # within the folder
    size: int
    mode: int
    changed_at: int  # in nanoseconds


class Bundle(NamedTuple):
    files: list[File]  # with the folders, each before its content
    boxes: bytes  # of all members
    part: NDArray[np.uint8]

    @property
    def spec(self) -> spec.Spec:
        return _spec_of(self.files)

    def pieces(self, rank: int) -> Iterator[tuple[str, int, NDArray[np.uint8]]]:
        """Give the files of this member's block, each with an offset and the bytes from there."""
        start, at = int(np.frombuffer(self.boxes, np.int64)[2 * rank]), 0
        for file in self.files:
            if len(piece := self.part[max(at - start, 0) : max(at + file.size - start, 0)]):
                yield file.path, max(start - at, 0), piece
            at += file.size


def _spec_of(files: list[File]) -> spec.Spec:
    shape, layout = [sum(it.size for it in files)], {"axis": 0, "halo": 0, "periodic": False}
    return spec.read(datum.make_spec(Bundles.noun, np.dtype(np.uint8), shape, **layout))


def _list_files(folder: Path, within: str = "") -> Iterator[File]:
    """A link counts as what it leads to."""
    for name in sorted(os.listdir(folder / within)):
        facts = (folder / (path := os.path.join(within, name))).stat()
        if stat.S_ISDIR(facts.st_mode):
            yield File(path, 0, facts.st_mode, facts.st_mtime_ns)
            yield from _list_files(folder, path)
        elif stat.S_ISREG(facts.st_mode):
            yield File(path, facts.st_size, facts.st_mode, facts.st_mtime_ns)


def _read(job: _core.Job, folder: Path, what: str) -> Bundle:
    def list_all() -> list[File]:
        files = [] if job.rank else list(_list_files(folder))
        if job.rank == 0 and not any(it.size for it in files):
            raise UsageError(
                f"the save of {what} has written nothing into the folder that it was given. It "
                "must write its files there, and close them"
            )
        return files

    checks.agree(job, "keep_files(saved)")
    files = checks.checked(job, "keep_files", list_all)
    checks.agree(job, "keep_files(listed)")
    files = mpi_library.wrap(job.inner).bcast(files)
    even = _spec_of(files).even(job.size, job.rank)
    bundle = Bundle(files, even.fields[1], np.empty(even.padded_shape, np.uint8))
    for path, offset, piece in bundle.pieces(job.rank):
        with open(folder / path, "rb") as file:
            file.seek(offset)
            if file.readinto(piece.data) != len(piece):
                raise OSError(f"{path} has become shorter since the save of {what} returned")
    return bundle


def _write(job: _core.Job, folder: Path, bundle: Bundle) -> None:
    """On several hosts the members take turns, since each host writes back whole pages."""
    for it in bundle.files if job.rank == 0 else ():
        (Path.mkdir if stat.S_ISDIR(it.mode) else Path.touch)(folder / it.path)
    hosts = {host for _, _, rank, host, _ in job.processes() if rank >= 0}
    for turn in range(job.size) if len(hosts) > 1 else [job.rank]:
        checks.agree(job, "keep_files(writing)")
        for path, offset, piece in bundle.pieces(job.rank) if turn == job.rank else ():
            with open(folder / path, "r+b") as file:
                file.seek(offset)
                file.write(piece.data)
    checks.agree(job, "keep_files(written)")
    for it in bundle.files if job.rank == 0 else ():
        os.chmod(folder / it.path, stat.S_IMODE(it.mode) | stat.S_IRUSR | stat.S_IWUSR)
        os.utime(folder / it.path, ns=(it.changed_at, it.changed_at))
    checks.agree(job, "keep_files(ready)")


def _are_equal(job: _core.Job, a: Bundle, b: Bundle) -> bool:
    is_equal = [it[:2] for it in a.files] == [it[:2] for it in b.files]
    return not job.agree("keep_files(equal)", 0, not (is_equal and np.array_equal(a.part, b.part)))


def _are_alike(job: _core.Job, a: Bundle, b: Bundle) -> bool:
    """A library may list its atoms or cells in another order once it has loaded them."""
    if _are_equal(job, a, b):
        return True
    excess = np.zeros(256, np.int64)
    for sign, part in (1, a.part), (-1, b.part):
        for at in range(0, len(part), _WINDOW_BYTES):
            excess += sign * np.bincount(part[at : at + _WINDOW_BYTES], minlength=256)
    return not mpi_library.wrap(job.inner).allreduce(excess).any()


class Bundles(Loadable[Bundle | None]):
    """None stands for the files until the first save."""

    noun, call, is_split = "files", "keep_files", True

    def __init__(self) -> None:
        super().__init__()
        self._dated: set[str] = set()  # whose files differ at every save, as by a time stamp

    def enter(self, job: _core.Job) -> None:
        shared_folder.remove_abandoned()

    def unbind(self) -> None:
        super().unbind()
        shared_folder.remove_abandoned()

    def begin(self, scope: Scope, name: str) -> None:
        self[name] = None
        with shared_folder.make(scope.job, self.label(name)):  # to refuse before any work is done
            pass

    def _ask(self, job: _core.Job, name: str) -> Bundle:
        with shared_folder.make(job, self.label(name)) as folder:
            self.bound[name].save(folder)
            return _read(job, folder, self.label(name))

    def save(self, scope: Scope, name: str) -> None:
        self[name] = self._ask(scope.job, name)

    def load(self, scope: Scope, name: str) -> None:
        if bundle := self[name]:
            with shared_folder.make(scope.job, self.label(name)) as folder:
                _write(scope.job, folder, bundle)
                self.bound[name].load(folder)

    def is_reproduced(self, scope: Scope, name: str) -> bool:
        saved = self[name]
        return saved is not None and _are_alike(scope.job, saved, self._ask(scope.job, name))

    def compare(self, scope: Scope, name: str) -> str | None:
        if not (saved := self[name]) or name in self._dated:
            return None
        job, present = scope.job, self._ask(scope.job, name)
        if _are_alike(job, saved, present):
            return None
        for seconds in 0, _TICK_SECONDS:
            time.sleep(seconds)
            if not _are_equal(job, present, self._ask(job, name)):
                self._dated.add(name)
                return None
        return "another save writes other data than was loaded"

    def checksum(self, name: str) -> int:
        return packing.digest_of(bundle.part) if (bundle := self[name]) else UNSAVED

    def whole(self, job: _core.Job, name: str) -> Any:
        """The files may differ with the size, so there is nothing to compare."""

    def pack(self, is_for_move: bool) -> list[Datum]:
        data: list[Datum] = []
        for name, bundle in self.items():
            listing = json.dumps(bundle.files if bundle else []).encode()
            data.append(packing.of_bytes(self.noun, PREFIX + name, listing, dtype=datum.TEXT))
            if bundle:
                held = split.from_boxes(bundle.spec.axes, bundle.boxes, -1)
                data.append((_core.ARRAY, bundle.spec.text, PREFIX + name, bundle.part, held.core))
        return data

    def unpack(self, job: _core.Job, data: list[Datum]) -> None:
        """A member that stays gets a new block, but no listing."""
        listings = {PREFIX + name: it.files for name, it in self.items() if it}
        for name, text in packing.unpack([it for it in data if it[0] == _core.VALUE]):
            listings[name] = [File(*it) for it in json.loads(text)]
            self[name.removeprefix(PREFIX)] = None
        for _, _, name, part, boxes in (it for it in data if it[0] == _core.ARRAY):
            self[name.removeprefix(PREFIX)] = Bundle(listings[name], boxes, part)


KIND = Bundles
