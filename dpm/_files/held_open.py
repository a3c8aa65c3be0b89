"""Finding a file that a C library holds open to write, of whose opening no audit hook hears.

Entering the function again would open it again, which empties it or repeats some of its output.
A file that is also open to read, as by HDF5 or MPI-IO, may have been opened to go on.
"""

import contextlib
import gc
import io
import os
from collections.abc import Callable, Iterator

from dpm._core import list_outputs

_Inode = tuple[int, int]
_SYSTEMS = "/dev/", "/proc/", "/sys/"

_excused: set[_Inode] = set()
opened_by_python: set[str] = set()


def begin_run() -> None:
    """What is open already is not the function's."""
    _excused.clear()
    _excused.update(list_outputs())
    opened_by_python.clear()


@contextlib.contextmanager
def excusing() -> Iterator[None]:
    """This process will not run the code within this again."""
    before = list_outputs()
    yield
    _excused.update(list_outputs().keys() - before)


def _has_file_object(descriptor: int) -> bool:
    files = (it for it in gc.get_objects() if type(it) is io.FileIO)
    return any(not it.closed and it.fileno() == descriptor for it in files)


def find(is_exempt: Callable[[str], bool]) -> str | None:
    for inode, descriptor in list_outputs().items():
        if inode in _excused:
            continue
        with contextlib.suppress(OSError):  # another thread has closed it
            path = os.readlink(f"/proc/self/fd/{descriptor}")
            is_own = path.startswith(_SYSTEMS) or "/dpm-spawn-" in path
            if is_own or path in opened_by_python or is_exempt(path):
                continue
            if not _has_file_object(descriptor) and inode in list_outputs():
                return path
            opened_by_python.add(path)
    return None
