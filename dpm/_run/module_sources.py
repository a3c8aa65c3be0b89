"""Giving every process the same code of the user's modules, though their files may be edited.

A process that joins later would otherwise import what is on disk by then, and compute something
else than the older ones. So it is given the source that those have loaded.
"""

import importlib
from collections.abc import Mapping
from importlib.machinery import SourceFileLoader
from types import CodeType, ModuleType

from dpm._fingerprint.sources import texts

loaded: dict[str, bytes] = {}  # the source that this process has run, by the name of its file
_given: dict[str, bytes] = {}


def adopt(sources: Mapping[str, bytes]) -> None:
    """Use these for the first import of each file. The user's own reload reads the file."""
    _given.update(sources)


def reload(module: ModuleType) -> None:
    """Run the module again, from the source that was last adopted."""
    loaded.pop(str(module.__file__), None)
    importlib.invalidate_caches()
    importlib.reload(module)


class Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType | None:
        __tracebackhide__ = True
        on_disk = self.get_data(self.path)
        source = on_disk if self.path in loaded else _given.get(self.path, on_disk)
        is_edited = source != on_disk
        code = self.source_to_code(source, self.path) if is_edited else super().get_code(fullname)
        loaded[self.path] = texts[self.path] = source
        return code
