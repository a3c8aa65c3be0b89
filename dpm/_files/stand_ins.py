"""Letting a rehearsal write and remove files, and then putting each back as it was."""

import contextlib
import filecmp
import os
import shutil
from collections.abc import Iterator

from dpm._base.errors import UsageError
from dpm._files.audit import DESTRUCTIVE, Act, Verb
from dpm._files.protection import files_at


def _aside(path: str) -> str:
    return f"{path}.dpm-original"


def _has_lost(original: str, present: str) -> bool:
    for name, facts in files_at(original):
        other = present + name.removeprefix(original)
        if facts.st_size and not (os.path.isfile(other) and filecmp.cmp(name, other, False)):
            return True
    return False


class StandIns:
    """An original keeps its inode, so the program's open files stay true to it.

    Several members may act on one path. The first to set it aside is the one to put it back.
    """

    def __init__(self) -> None:
        self.destroyed: dict[str, Act] = {}
        self._appended: dict[str, Act] = {}
        self._set_aside: list[str] = []
        self._lengths: dict[str, int | None] = {}  # None for a file that was not there

    @property
    def has_heard(self) -> bool:
        return bool(self.destroyed or self._lengths)

    def _is_known(self, path: str) -> bool:
        return any((path + os.sep).startswith(it + os.sep) for it in self.destroyed)

    def _protect(self, act: Act) -> None:
        path, aside = act.path, _aside(act.path)
        if os.path.isdir(path):
            if not os.path.lexists(aside):
                os.rename(path, aside)
                self._set_aside.append(path)
                os.makedirs(path, exist_ok=True)
            return
        with contextlib.suppress(FileExistsError):
            os.link(path, aside)
            self._set_aside.append(path)
        if act.verb is Verb.EMPTY and os.path.samefile(path, aside):
            os.unlink(path)

    def hear(self, act: Act) -> None:
        if self._is_known(act.path):
            return
        exists = os.path.exists(act.path)
        if not exists and not os.path.lexists(_aside(act.path)):
            self._lengths.setdefault(act.path, None)
        elif act.verb is Verb.APPEND and exists:
            self._lengths.setdefault(act.path, os.path.getsize(act.path))
            self._appended.setdefault(act.path, act)
        if act.verb in DESTRUCTIVE:
            try:
                self._protect(act) if exists and self._lengths.get(
                    act.path, 0
                ) is not None else None
            except FileNotFoundError:  # another member was quicker
                pass
            except OSError as error:
                raise UsageError(f"{act}, and dpm cannot keep a copy: {error}") from None
            self.destroyed[act.path] = act

    def find_lost(self) -> list[Act]:
        """Return the acts after which a file no longer has what it had."""
        return [self.destroyed[it] for it in self._set_aside if _has_lost(_aside(it), it)]

    def find_lengthened(self) -> Iterator[tuple[Act, int]]:
        """Give each act that has added to a file, with the length that the file had."""
        for path, act in self._appended.items():
            length = self._lengths[path] or 0
            if os.path.isfile(path) and os.path.getsize(path) > length:
                yield act, length

    def remove_new(self) -> None:
        """All members do this before any puts an original back."""
        for path, length in self._lengths.items():
            with contextlib.suppress(OSError):
                if length is None:
                    os.unlink(path)
                elif os.path.getsize(path) > length and not os.path.lexists(_aside(path)):
                    os.truncate(path, length)

    def put_back(self) -> None:
        while self._set_aside:
            if os.path.isdir(_aside(path := self._set_aside.pop())):
                shutil.rmtree(path, ignore_errors=True)
            os.replace(_aside(path), path)
            with contextlib.suppress(FileNotFoundError):  # renaming a link to its twin does nothing
                os.unlink(_aside(path))
