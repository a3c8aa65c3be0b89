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
import select
import signal
import socket
import struct
import sys
from typing import Any, NamedTuple

from dpm import _core
from dpm._base import entry_points, loading, mpi_library
from dpm._base.environment import share_threads, threads_for
from dpm._newcomers import newcomer, preloading
from dpm._newcomers.likeness import Likeness

STUB = os.path.join(os.path.dirname(_core.__file__), "lib", "dpm-stub")
_THREE_INTEGERS = struct.Struct("3i")  # a peer's credentials, and the stub's news
_REST_SECONDS = 0.2  # after a batch, so that the next fork does not compete with its newcomers


class Imports(NamedTuple):
    own: list[str]  # dpm's modules
    libraries: list[tuple[str, str]]  # each after its importer, which must be there already
    barred: set[str]  # packages for whose import the user's code may prepare
    known: set[str]  # the packages that may be imported at all


class Plan(NamedTuple):
    name: str
    tie: int
    surroundings: tuple[Any, ...]
    imports: Imports


def _import_all(imports: Imports) -> None:
    for name in imports.own:
        preloading.import_if_safe(name, set(), imports.known)
    refused = set[str]()
    for importer, name in imports.libraries:
        is_due = importer in sys.modules and name.partition(".")[0] not in refused
        if (
            is_due
            and not preloading.import_if_safe(name, imports.barred, imports.known)
            and name.partition(".")[0] not in sys.modules
        ):
            refused.add(name.partition(".")[0])
    settings = importlib.import_module("mpi4py").rc
    settings.initialize = False
    mpi_library.load()
    del settings.initialize


def _await_stub(channel: socket.socket, likeness: Likeness, is_early: bool) -> None:
    """Become a keeper, and return in its child once a stub has accepted that."""
    with contextlib.suppress(Exception):
        os.setpgid(0, 0)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if child := preloading.fork_bound():
            channel.set_inheritable(True)
            os.execv(STUB, [STUB, "--keep", str(channel.fileno()), str(child)])
        preloading.reseed()
        if is_early:
            preloading.take_pages()
        stub = int(channel.recv(32))
        streams = socket.recv_fds(channel, 1, 3)[1]
        if len(streams) == 3 and likeness.take_place(stub, streams):
            channel.send(_THREE_INTEGERS.pack(os.getpid(), 0, 0))
            if channel.recv(1):
                if not is_early and "DPM_SPAWNED_AHEAD" in os.environ:  # to shorten its first entry
                    preloading.take_pages()
                return
    os._exit(1)


def _accept(listener: socket.socket, seconds: float | None) -> tuple[socket.socket, int] | None:
    """Return a stub of this user's and its pid, unless the time is up."""
    while select.select([listener], [], [], seconds)[0]:
        stub = listener.accept()[0]
        peer = stub.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _THREE_INTEGERS.size)
        pid, user, _ = _THREE_INTEGERS.unpack(peer)
        if user == os.geteuid():
            return stub, pid
        stub.close()
    return None


def _serve(name: str, tie: int, likeness: Likeness) -> None:
    """Give each stub a channel to a fork, which is made ahead if there is time. Return in those."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that keepers need no waiting for
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(f"\0{name}")
        listener.listen(socket.SOMAXCONN)
        asker = None
        while True:
            stubs_end, forks_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            with stubs_end, forks_end:
                if not os.fork():
                    for it in listener, stubs_end, *(asker or ())[:1]:
                        it.close()
                    os.close(tie)
                    return _await_stub(forks_end, likeness, is_early=not asker)
                forks_end.close()
                stub, pid = asker or _accept(listener, None) or os._exit(1)
                with stub, contextlib.suppress(OSError):
                    stubs_end.send(b"%d" % pid)
                    socket.send_fds(stub, [b"!"], [stubs_end.fileno()])
            asker = _accept(listener, _REST_SECONDS)


def main() -> None:
    if "mpi4py.MPI" in sys.modules or "numpy" in sys.modules:  # as by sitecustomize
        os._exit(1)
    with open(0, "rb", closefd=False) as pipe:
        plan: Plan = pickle.load(pipe)
    os.set_inheritable(plan.tie, False)
    with open(os.devnull, "r+b") as nothing:
        for stream in range(3):
            os.dup2(nothing.fileno(), stream)
    early = entry_points.list_early_variables()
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
    _serve(plan.name, plan.tie, Likeness(early))

    loading.open_sealed_environment()  # these two as at the import of dpm
    mpi_library.adopt_settings()
    newcomer.main(set_by_imports)
