"""The warm process, which has made a newcomer's imports but not begun MPI, and forks newcomers.

csrc/stub/stub.c draws the processes. The warm one serves one run, on the owner's host, with all
signals blocked. Its forks do not depend on it. If it fails or is in doubt, it only hangs up, and
the stub starts the newcomer. NumPy must not load before the owner's variables are adopted.
"""

import contextlib
import gc
import importlib
import os
import pickle
import signal
import socket
import struct
import sys
from typing import Any, NamedTuple

from dpm import _core
from dpm._base import entry_points, loading, mpi_library
from dpm._base.environment import share_threads, threads_for
from dpm._base.user_files import file_of
from dpm._newcomers import newcomer, preloading
from dpm._newcomers.likeness import Inheritance, Likeness

STUB = os.path.join(os.path.dirname(_core.__file__), "lib", "dpm-stub")
_THREE_INTEGERS = struct.Struct("3i")  # a peer's credentials, and the stub's news
_STUB_SECONDS = 1.0  # for it to send its streams


class Imports(NamedTuple):
    own: list[str]  # dpm's modules
    libraries: list[tuple[str, str]]  # each after its importer, which must be there already
    barred: set[str]  # packages for whose import the user's code may prepare


class Plan(NamedTuple):
    name: str
    tie: int
    surroundings: tuple[Any, ...]
    imports: Imports


def _import_all(imports: Imports) -> None:
    for name in imports.own:
        importlib.import_module(name)
    refused = set[str]()
    for importer, name in imports.libraries:
        is_due = importer in sys.modules and name.partition(".")[0] not in refused
        if (
            is_due
            and not preloading.import_if_safe(name, imports.barred)
            and name.partition(".")[0] not in sys.modules
        ):
            refused.add(name.partition(".")[0])
    settings = importlib.import_module("mpi4py").rc
    settings.initialize = False
    mpi_library.load()
    del settings.initialize


def _date_files(files: list[str]) -> list[int]:
    return [os.stat(it).st_ctime_ns for it in files]


def _fork_kept(stub: socket.socket, streams: list[int], inheritance: Inheritance) -> None:
    """Become a keeper, and return in its child once the stub has accepted that."""
    try:
        os.setpgid(0, 0)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        stub.setblocking(True)
        if child := preloading.fork_bound():
            for stream in streams:
                os.close(stream)
            stub.set_inheritable(True)
            os.execv(STUB, [STUB, "--keep", str(stub.fileno()), str(child)])
        inheritance.take(streams)
        stub.send(_THREE_INTEGERS.pack(os.getpid(), 0, 0))
        if stub.recv(1):
            return
    except Exception:
        pass
    os._exit(1)


def _serve(name: str, likeness: Likeness) -> None:
    """Return in each newcomer."""
    files = [it for it in map(file_of, list(sys.modules.values())) if it and os.path.exists(it)]
    dates = _date_files(files)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that keepers need no waiting for
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(f"\0{name}")
        listener.listen(socket.SOMAXCONN)
        while True:
            streams = list[int]()
            with listener.accept()[0] as stub, contextlib.suppress(OSError):
                peer = stub.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _THREE_INTEGERS.size)
                pid, user, _ = _THREE_INTEGERS.unpack(peer)
                if user != os.geteuid():
                    continue
                stub.settimeout(_STUB_SECONDS)
                streams = socket.recv_fds(stub, 1, 3)[1]
                inheritance = likeness.compare(pid) if len(streams) == 3 else None
                if inheritance and _date_files(files) == dates and not os.fork():
                    listener.close()
                    return _fork_kept(stub, streams, inheritance)
            for stream in streams:
                os.close(stream)


def main() -> None:
    if "mpi4py.MPI" in sys.modules or "numpy" in sys.modules:  # as by sitecustomize
        os._exit(1)
    with open(0, "rb", closefd=False) as pipe:
        plan: Plan = pickle.load(pipe)
    os.set_inheritable(plan.tie, False)
    with open(os.devnull, "r+b") as nothing:
        for stream in range(3):
            os.dup2(nothing.fileno(), stream)
    likeness = Likeness(entry_points.list_early_variables())
    newcomer.adopt(plan.surroundings)
    adopted = dict(os.environ)
    threads = threads_for(os.environ, share_threads({}, 2))  # the most that a newcomer gets
    os.environ |= threads
    _import_all(plan.imports)
    if not preloading.is_single_threaded():
        os._exit(1)
    set_by_imports = dict(os.environ.items() - adopted.items()) | threads
    sys.stdout.flush()
    sys.stderr.flush()
    gc.collect()  # or a newcomer soon would, and copy each page for it
    _serve(plan.name, likeness)

    os.close(plan.tie)
    preloading.reseed()
    loading.open_sealed_environment()  # these two as at the import of dpm
    mpi_library.adopt_settings()
    newcomer.main(set_by_imports)
