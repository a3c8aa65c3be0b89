"""The user's own modules: their sources, and what each held at the end of its import.

A process that joins later would import what is on disk by then. So it is given the sources that
the sender has run. ``import dpm`` loads this, so it cannot import NumPy.
"""

import contextlib
import importlib
import itertools
import os
import re
import sys
import threading
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from dpm._base.user_files import file_of, is_users_file
from dpm._fingerprint.nodes import ATOMS
from dpm._fingerprint.sources import texts
from dpm._shipping import places
from dpm._shipping.places import Place

HUGE_BYTES = 1 << 24  # a member keeps its own array of that size, if the import made them alike

_SETS_ATTRIBUTE = re.compile(rb"^(\w+)\.(\w+) *=", re.MULTILINE)

_numbers = itertools.count()


class Version(NamedTuple):
    number: int  # another one after each reload; -1 if the sender has not imported it
    file: str
    source: bytes


def sign(value: Any) -> Any:
    """What tells a value from its replacement, without keeping it alive."""
    if type(value) in ATOMS:
        return value
    if type(value).__name__ == "ndarray" and value.nbytes >= HUGE_BYTES and value.dtype != object:
        return "array", importlib.import_module("dpm._fingerprint.graph").checksum(value)
    return id(value), type(value)


class Imported:
    def __init__(self, module: ModuleType, source: bytes | None) -> None:
        self.module, self.file = module, str(file_of(module))
        self.environment = dict(os.environb) if b"environ" in (source or b"") else None
        self.baseline = places.flatten(module, (module.__name__,), signer, signer is not sign)
        self._begin_version(source or self._read())

    def _read(self) -> bytes:
        with contextlib.suppress(OSError):
            return Path(self.file).read_bytes() if self.file.endswith(".py") else b""
        return b""

    def _list_patchable(self) -> list[int]:
        """IPython's %autoreload may replace code and constants, and not run the module."""
        if "IPython.extensions.autoreload" not in sys.modules:
            return []
        values = list(vars(self.module).values())
        values += [part for it in values if isinstance(it, type) for part in vars(it).values()]
        return [id(it.__code__ if type(it) is FunctionType else it) for it in values]

    def _begin_version(self, source: bytes) -> None:
        self.version = Version(next(_numbers), self.file, source)
        self._patchable, latest[0] = self._list_patchable(), self.version

    def is_edited(self) -> bool:
        source = self._read()
        if source != self.version.source and self._patchable != self._list_patchable():
            self._begin_version(source)
        return source != self.version.source


imported: dict[str, Imported] = {}
latest: dict[int, Version] = {}  # for a watch
loaded: dict[str, bytes] = {}  # the source that this process has run, by the name of its file
given: dict[str, bytes] = {}  # for the first import of each file. A reload reads the file
signer: Callable[[Any], Any] = sign
# A receiver's: what it does around an import, the modules that it awaits, and first values.
around_import: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
awaited: set[str] = set()
presets: dict[str, list[tuple[Place, Any]]] = {}

_known: dict[str, int] = {}  # the number of each module's version that this process was given
_looked_at: dict[str, Any] = {}  # a copy of sys.modules
_importing = threading.local()


def _note(name: str, module: ModuleType, source: bytes | None) -> None:
    # This may run the user's code, as in __len__, and must not make an import fail.
    with contextlib.suppress(Exception):
        imported[name] = Imported(module, source)
        for holder, attribute in _SETS_ATTRIBUTE.findall(source or b""):
            if other := imported.get(getattr(vars(module).get(holder.decode()), "__name__", "")):
                place = other.module.__name__, attribute.decode()
                other.baseline[place] = signer(vars(other.module)[place[1]])


def note_the_rest() -> None:
    """Take up modules that were imported before dpm, or by another loader such as pytest's."""
    if _looked_at == sys.modules:
        return
    for name, module in (present := sys.modules.copy()).items():
        is_new = module is not _looked_at.get(name) and module is not present["__main__"]
        is_noted = name in imported and imported[name].module is module
        if is_new and not is_noted and is_users_file(file_of(module)):
            _note(name, module, None)
    _looked_at.clear()
    _looked_at.update(present)


def preset(name: str, is_spared: Callable[[Place], bool] = lambda place: False) -> None:
    """Set what the sender has set, since the next module may read it as it is imported."""
    for place, value in presets.get(name, ()):
        with contextlib.suppress(Exception):
            if not is_spared(place):
                places.put(places.get(sys.modules[name], *place[1:-1]), place[-1], value)


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType | None:
        __tracebackhide__ = True
        on_disk = self.get_data(self.path)
        source = on_disk if self.path in loaded else given.get(self.path, on_disk)
        is_edited = source != on_disk
        code = self.source_to_code(source, self.path) if is_edited else super().get_code(fullname)
        loaded[self.path] = texts[self.path] = source
        return code

    def exec_module(self, module: ModuleType) -> None:
        __tracebackhide__ = True
        is_outermost = not getattr(_importing, "is_active", False)
        with around_import() if is_outermost else contextlib.nullcontext():
            _importing.is_active = True
            try:
                super().exec_module(module)
            finally:
                _importing.is_active = not is_outermost
            if is_users_file(self.path):
                _note(self.name, module, loaded[self.path])
            preset(self.name)


class _Finder:
    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        for finder in sys.meta_path[sys.meta_path.index(cls) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                is_wanted = is_users_file(spec.origin) or name in awaited
                if type(spec.loader) is SourceFileLoader and is_wanted:
                    spec.loader = _Loader(name, spec.loader.path)
                return spec
        return None


def start_noting() -> None:
    note_the_rest()
    sys.meta_path.insert(0, _Finder)


def is_outdated(name: str, version: Version) -> bool:
    """Whether this process has imported the module, and the sender has another version."""
    if name not in sys.modules or version.number == _known.get(name):
        return False
    has_reloaded = _known.get(name, -1) >= 0
    return has_reloaded or loaded.get(version.file, version.source) != version.source


def give(versions: Mapping[str, Version]) -> None:
    given.update({it.file: it.source for name, it in versions.items() if it[0] != _known.get(name)})


def bring_up_to(versions: Mapping[str, Version]) -> list[str]:
    """Run again each module that is outdated, and return their names."""
    outdated = [name for name, version in versions.items() if is_outdated(name, version)]
    give(versions)
    _known.update({name: version.number for name, version in versions.items()})
    importlib.invalidate_caches()
    for name in outdated:
        loaded.pop(versions[name].file, None)
        try:
            importlib.reload(sys.modules[name])
        except Exception:
            del sys.modules[name]  # so that whatever needs it imports it, and shows the error
    return outdated
