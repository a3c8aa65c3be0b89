"""Importing in the warm process only those libraries whose import leaves a fork nothing to miss.

No watch can see all that an import keeps, such as a seed from the clock, so only known packages
count. Their versions and options vary, so each import is also first tried in a fork, and watched.
"""

import contextlib
import ctypes
import importlib
import os
import pickle
import random
import re
import signal
import sys
import time
import traceback
from collections.abc import Callable, ItemsView
from importlib.machinery import ExtensionFileLoader
from typing import Any, NoReturn

from dpm._base.environment import is_own
from dpm._base.user_files import is_users_file

_PR_SET_PDEATHSIG = 1
_THREAD_SECONDS = 0.2  # for one that has been joined to leave /proc
_POPULATE_READ, _POPULATE_WRITE = 22, 23
_LARGEST_CODE_BYTES = 4 << 20  # little of a larger library is used
_MAPPING = re.compile(r"^(\w+)-(\w+) (..).p .*?^Anonymous: +(\d+)", re.MULTILINE | re.DOTALL)
_HARMLESS_DRAWERS = {"scipy.stats._new_distributions"}  # for the examples in its docstrings
_libc = ctypes.CDLL(None)


def fork_bound() -> int:
    """Fork a child that dies with this process."""
    parent = os.getpid()
    if not (child := os.fork()):
        _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        if os.getppid() != parent:
            os._exit(1)
    return child


def is_single_threaded() -> bool:
    """A library that is ready for forks, as OpenBLAS is, ends its threads at the first."""
    if len(os.listdir("/proc/self/task")) > 1:
        os.waitpid(os.fork() or os._exit(0), 0)
    deadline = time.monotonic() + _THREAD_SECONDS
    while len(os.listdir("/proc/self/task")) > 1:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.001)
    return True


def reseed() -> None:
    """In a fork. Python does so itself for ``random``."""
    if numpys := sys.modules.get("numpy.random"):
        numpys.seed()


def take_pages() -> None:
    """In a fork, map and copy now the pages that it would fault on one by one. Needs Linux 5.14."""
    mappings = []
    with contextlib.suppress(OSError), open("/proc/self/smaps", errors="replace") as file:
        mappings = _MAPPING.findall(file.read())
    for first, last, mode, anonymous in mappings:
        start, size = int(first, 16), int(last, 16) - int(first, 16)
        if mode == "rw" and size <= 2 * 1024 * int(anonymous):  # so not a library's idle buffer
            _libc.madvise(ctypes.c_size_t(start), ctypes.c_size_t(size), _POPULATE_WRITE)
        elif mode == "r-" and size <= _LARGEST_CODE_BYTES:
            _libc.madvise(ctypes.c_size_t(start), ctypes.c_size_t(size), _POPULATE_READ)


def _refuse() -> NoReturn:
    """An exception would not do, since the library may handle it."""
    os._exit(1)


class _Finder:
    """Refuses MPI, which has not begun, the user's code, and packages that are not known."""

    def __init__(self, barred: set[str], known: set[str]) -> None:
        self._barred, self._known = {"mpi4py.MPI", *barred}, {*sys.stdlib_module_names, *known}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        others = (it for it in sys.meta_path if it is not self and hasattr(it, "find_spec"))
        spec = next(filter(None, (it.find_spec(name, path, target) for it in others)), None)
        if name in self._barred or (spec and spec.has_location and is_users_file(spec.origin)):
            _refuse()
        if spec and name.partition(".")[0] not in self._known and "_sysconfigdata" not in name:
            _refuse()
        if spec and isinstance(spec.loader, ExtensionFileLoader):
            with contextlib.suppress(OSError):  # which the import will meet too
                if hasattr(ctypes.CDLL(spec.origin), "MPI_Init"):
                    _refuse()
        return spec


def _guard(holder: Any, name: str, is_refused: Callable[..., bool]) -> None:
    original = getattr(holder, name)

    def guarded(*args: Any, **kwargs: Any) -> Any:
        return _refuse() if is_refused(*args, *kwargs.values()) else original(*args, **kwargs)

    setattr(holder, name, guarded)


def _list_callers() -> list[str]:
    """For a guard's condition, the module of each frame that has led to the guarded call."""
    return [str(it.f_globals.get("__name__")) for it, _ in traceback.walk_stack(sys._getframe(3))]


def _keeps_pid() -> bool:
    """Python's own modules and psutil look at it again when they are used."""
    return _list_callers()[0].partition(".")[0] not in {*sys.stdlib_module_names, "psutil"}


def _keeps_entropy(*args: Any) -> bool:
    return _HARMLESS_DRAWERS.isdisjoint(_list_callers())


def _keeps_variable(variables: Any, name: Any) -> bool:
    """A walk through all of them is a library's search for its own."""
    is_threads = name == "OMP_NUM_THREADS" and "DPM_THREADS" in variables
    is_varying = is_threads or is_own(str(name), False)
    return is_varying and sys._getframe(2).f_code is not ItemsView.__iter__.__code__


def _watch(barred: set[str], known: set[str]) -> None:
    """Refuse what would differ in each newcomer: its rank, its threads, its pid, and entropy."""
    os.environ["PMIX_RANK"] = "0"  # for a library that copies all variables
    _guard(type(os.environ), "__getitem__", _keeps_variable)
    _guard(os, "getpid", _keeps_pid)
    for holder, name in (os, "urandom"), (os, "getrandom"), (random, "_urandom"):
        if hasattr(holder, name):
            _guard(holder, name, _keeps_entropy)
    _guard(random.Random, "seed", lambda _, seed=None, *rest: seed is None)
    sys.meta_path.insert(0, _Finder(barred, known))


def _observe() -> list[Any]:
    """Return what no import may change, because a fork would share it, lose it or draw it anew."""
    with open("/proc/self/maps") as maps, open("/proc/self/status") as status:
        shared = [it for it in maps if it.split()[1].endswith("s") and "gconv" not in it]
        # The C library catches two signals of its own once there has been a thread.
        masks = [int(it[7:], 16) & ~(3 << 31) for it in status if it[:6] in ("SigIgn", "SigCgt")]
    try:
        has_children = os.waitpid(-1, os.WNOHANG) is not None
    except ChildProcessError:
        has_children = False
    sys.stdout.flush()
    sys.stderr.flush()
    return [
        *(shared, masks, has_children, os.listdir("/proc/self/fd"), os.fstat(1).st_size),
        *(sys.path[:], os.getcwd(), os.sched_getaffinity(0), signal.getitimer(signal.ITIMER_REAL)),
        *(random.getstate(), pickle.dumps(sys.modules["numpy.random"].get_state())),
    ]


def _try(name: str, barred: set[str], known: set[str]) -> NoReturn:
    try:
        os.setpgid(0, 0)
        output = os.memfd_create("output")
        os.dup2(output, 1)
        os.dup2(output, 2)
        # These draw entropy, but a newcomer gets a new seed, and the owner's key.
        for renewed in "numpy.random", "multiprocessing":
            importlib.import_module(renewed)
        before = _observe()
        _watch(barred, known)
        importlib.import_module(name)
        os._exit(0 if _observe() == before and is_single_threaded() else 1)
    finally:
        os._exit(1)


def import_if_safe(name: str, barred: set[str], known: set[str]) -> bool:
    if name in sys.modules:
        return True
    trial = fork_bound() or _try(name, barred, known)
    end = os.waitid(os.P_PID, trial, os.WEXITED | os.WNOWAIT)
    with contextlib.suppress(OSError):
        os.killpg(trial, signal.SIGKILL)  # any programs that it has started
    os.waitpid(trial, 0)
    if is_safe := bool(end and (end.si_code, end.si_status) == (os.CLD_EXITED, 0)):
        importlib.import_module(name)
    return is_safe
