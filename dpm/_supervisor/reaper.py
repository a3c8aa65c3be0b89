"""Runs a launcher, and sees to it that no process of its job outlives it.

It is a program, whose command line reaper_start.py makes. It also ends the job when its parent is
gone. So that it starts quickly, it needs nothing of dpm, and little of the standard library.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import marshal
import math
import os
import select
import signal
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any, NoReturn

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_LAUNCHER_SECONDS = 3.0  # for the launcher to end its job, before all is killed
_FOR_THE_RANKS = signal.SIGINT, signal.SIGTERM
SIGNALS = *_FOR_THE_RANKS, signal.SIGUSR1, signal.SIGHUP
PATIENT = 128  # in an order, with a signal after which the ranks may take any time to save
_LOOK_SECONDS, _EAGER_SECONDS = 0.25, 0.05
AWAIT_ORDERS = "--orders"  # and a pipe, in place of a command
_PACKET_BYTES, _SIZE_BYTES = 4000, 4
_TEMPORARY = os.environ.get("TMPDIR") or "/tmp"


class Orders:
    """A terminal and a scheduler signal every process, but only the supervisor knows for whom."""

    def __init__(
        self, pipe: int, grace_seconds: float, has_near_ranks: bool, cuts_input: bool
    ) -> None:
        self.pipe = (
            pipe  # brings the launch and then a byte for each signal. Its end ends the launch
        )
        self.grace_seconds = grace_seconds
        self.has_near_ranks, self.cuts_input = has_near_ranks, cuts_input


def _descendants(pid: int, recursive: bool) -> list[Any]:
    import psutil

    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).children(recursive)
    return []


def _launched(launcher: int) -> Iterator[Any]:
    """Hydra puts a proxy between itself and the ranks of each launch or spawn."""
    import psutil

    for child in _descendants(launcher, recursive=False):
        with contextlib.suppress(psutil.Error):
            is_proxy = child.name() == "hydra_pmi_proxy"
            yield from child.children() if is_proxy else [child]


def ranks_of(launcher: int) -> Iterator[Any]:
    """The processes on this host that the launcher started, some of them inside a shell."""
    import psutil

    for child in _launched(launcher):
        with contextlib.suppress(psutil.Error):
            if {"PMIX_RANK", "PMI_RANK"} & set(child.environ()):  # others lead to another host
                yield child


def _programs_in(rank: Any) -> list[Any]:
    return list(rank.children()) if rank.cmdline()[:2] == ["/bin/sh", "-c"] else [rank]


def _starts_ranks_by_srun(launcher: int) -> bool:
    """Then none descends from the launcher. Hydra starts even this host's ranks that way."""
    import psutil

    with contextlib.suppress(psutil.Error):
        if psutil.Process(launcher).name() == "srun":
            return True
        is_hydra = "hydra" in psutil.Process(launcher).exe()
        return is_hydra and any(child.name() == "srun" for child in _descendants(launcher, False))
    return False


def _is_starting(launcher: int) -> bool:
    """Whether this host's ranks would all miss SIGUSR1, which they ignore until they import dpm."""
    import psutil

    for rank in ranks_of(launcher):
        with contextlib.suppress(OSError, psutil.Error):
            for program in _programs_in(rank):
                with open(f"/proc/{program.pid}/status") as file:
                    status = file.read()
                if int(status.partition("SigCgt:")[2].split()[0], 16) >> (signal.SIGUSR1 - 1) & 1:
                    return False
    return not _starts_ranks_by_srun(launcher)


def _signal_ranks(launcher: int, number: int, spans_hosts: bool, saves: bool = False) -> bool:
    """Return whether any got it.

    Only Ctrl-C is also for the programs that they run, unless the step must end so as to save.
    """
    import psutil

    spans_hosts |= _starts_ranks_by_srun(launcher)
    # Of these signals, only SIGUSR1 can reach other hosts. It too makes a job save and stop.
    has_ranks = spans_hosts and number != signal.SIGINT
    if has_ranks:
        os.kill(launcher, signal.SIGUSR1)
        if number == signal.SIGUSR1:
            return True
    for child in list(ranks_of(launcher)):  # found first, so that all get it at once
        with contextlib.suppress(OSError, psutil.Error):
            has_ranks = True
            if number == signal.SIGINT and not saves:
                os.killpg(child.pid, number)
                continue
            for rank in _programs_in(child):
                rank.send_signal(number)
    return has_ranks


def _has_ended(child: int) -> bool:
    return bool(os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT))


def _reap_orphans(launcher: int) -> None:
    with contextlib.suppress(ChildProcessError):
        while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if ended.si_pid == launcher:
                return
            os.waitpid(ended.si_pid, 0)


def _kill_the_rest() -> None:
    """Orphans become this process's children, so none can slip away."""
    with contextlib.suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                for process in _descendants(os.getpid(), recursive=True):
                    with contextlib.suppress(OSError):
                        os.kill(process.pid, signal.SIGKILL)
                time.sleep(0.01)


def _remove_session(launcher: int) -> None:
    """Open MPI's launcher cannot do that itself if it is killed."""
    import glob
    import shutil

    for pattern in f"ompi.{launcher}", f"ompi.*/pid.{launcher}":
        for folder in glob.glob(os.path.join(glob.escape(_TEMPORARY), pattern)):
            shutil.rmtree(folder, ignore_errors=True)


def _list_paths(folder: str, prefix: str) -> list[str]:
    with contextlib.suppress(OSError):
        return [os.path.join(folder, it) for it in os.listdir(folder) if it.startswith(prefix)]
    return []


def _remove_abandoned_files(since: float) -> None:
    """Remove the shared memory and the logs of spawns that killed processes leave under MPICH.

    Their names do not tell whose they were, but a living job keeps its own open.
    """
    for path in *_list_paths("/dev/shm", "mpich_"), *_list_paths(_TEMPORARY, "dpm-spawn-"):
        with contextlib.suppress(OSError):
            details = os.lstat(path)
            if details.st_uid == os.getuid() and details.st_ctime >= since:
                with open(path, "rb") as file:
                    fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # SIGIO would be fatal
                    fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)  # fails if it is open
                    os.unlink(path)


def _prepare_launcher(prctl: Callable[..., int], program: str) -> None:
    """Leave SIGHUP as the one signal at which the launcher ends its job.

    A terminal sends SIGINT to every process, and a scheduler SIGTERM. The launcher would kill its
    ranks before they could save.
    """
    is_hydra = "hydra" in os.path.basename(os.path.realpath(program))
    if is_hydra or signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # nohup
        os.setsid()  # away from the terminal
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    # mpiexec unblocks signals for its ranks, but Hydra's inherit its mask.
    signal.pthread_sigmask(signal.SIG_SETMASK, {signal.SIGTERM, *[signal.SIGINT] * (not is_hydra)})
    prctl(_PR_SET_PDEATHSIG, signal.SIGHUP, 0, 0, 0)


def _become_launcher(prctl: Callable[..., int], command: list[str], stdin: int | None) -> NoReturn:
    try:
        _prepare_launcher(prctl, command[0])
        for number in signal.SIGPIPE, signal.SIGXFSZ:  # which Python ignores
            signal.signal(number, signal.SIG_DFL)
        if stdin is not None:
            os.dup2(stdin, 0)
        os.closerange(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)
        os.execvp(command[0], command)
    except OSError as error:
        print(f"dpm: cannot run {command[0]}: {error.strerror}", file=sys.stderr, flush=True)
    finally:
        os._exit(1)


def _cut_input(writing: int) -> None:
    """Pass on this process's input in packets, of which a read takes only one.

    Open MPI 5 drops a larger piece on its way to another host.
    """
    import threading

    def feed() -> None:
        with contextlib.suppress(OSError), open(writing, "wb", buffering=0) as pipe:
            while packet := os.read(0, _PACKET_BYTES):
                pipe.write(packet)

    threading.Thread(target=feed, daemon=True).start()


def _hear_signals(orders: Orders | None) -> Callable[[float], bytes]:
    """Return a function that waits that long for signals, and returns their numbers.

    With orders, it returns those of the pipe instead, and a 0 once that has been closed.
    """
    heard, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wakeup)
    for number in (*SIGNALS, signal.SIGCHLD):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
    poller = select.poll()
    for pipe in [heard, orders.pipe] if orders else [heard]:
        poller.register(pipe, select.POLLIN)

    def listen(seconds: float) -> bytes:
        ready = dict(poller.poll(seconds * 1e3))
        own = os.read(heard, 64) if heard in ready else b""
        if orders is None:
            return own
        ordered = (os.read(orders.pipe, 64) or b"\0") if orders.pipe in ready else b""
        if ordered == b"\0":
            poller.unregister(orders.pipe)
        return bytes(number for number in own if number == signal.SIGCHLD) + ordered

    return listen


def _keep(command: list[str], parent: int, orders: Orders | None) -> int:
    """Run the launcher until it ends or has to, and return its status as a shell gives it.

    A first SIGINT or SIGTERM among the orders goes on to the ranks, which have their grace to end.
    SIGUSR1 goes on once they can hear it.
    """
    prctl, owes_warning = ctypes.CDLL(None).prctl, False
    received: int | None = None
    prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    terminate_at = kill_at = math.inf
    spans_hosts, has_near_ranks = "DPM_HOSTS" in os.environ, not orders or orders.has_near_ranks
    listen, started_at = _hear_signals(orders), time.time()
    feed = os.pipe2(os.O_DIRECT | os.O_CLOEXEC) if orders and orders.cuts_input else None
    if not (launcher := os.fork()):
        _become_launcher(prctl, command, feed[0] if feed else None)
    if feed:
        _cut_input(feed[1])
    while not _has_ended(launcher) and time.monotonic() < kill_at:
        for number in listen(_EAGER_SECONDS if owes_warning else _LOOK_SECONDS):
            if number == signal.SIGCHLD:
                _reap_orphans(launcher)
            elif number == signal.SIGUSR1:
                owes_warning = True
            elif number & PATIENT:
                received = number - PATIENT
                has_ranks = _signal_ranks(launcher, received, spans_hosts, saves=True)
                terminate_at = math.inf if has_ranks else 0
            elif number in _FOR_THE_RANKS and received is None and orders:
                has_ranks = _signal_ranks(launcher, number, spans_hosts)
                received, terminate_at = number, time.monotonic() + orders.grace_seconds * has_ranks
            else:
                received, terminate_at = received or number, 0
        if owes_warning and not (has_near_ranks and _is_starting(launcher)):
            _signal_ranks(launcher, signal.SIGUSR1, spans_hosts)
            owes_warning = False
        if kill_at == math.inf and (time.monotonic() >= terminate_at or os.getppid() != parent):
            os.kill(launcher, signal.SIGHUP)
            kill_at = time.monotonic() + _LAUNCHER_SECONDS
    os.kill(launcher, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(launcher, 0)[1])
    _kill_the_rest()
    if status != 0:
        _remove_session(launcher)
    _remove_abandoned_files(started_at)
    if received and (kill_at < math.inf or (status != 0 and received == signal.SIGINT)):
        return 128 + received
    return status if status >= 0 else 128 - status


def keep_fork(parent: int) -> None:
    """Return in a fork. This process stays behind as its reaper, and exits with its status."""
    prctl, heard, started_at = ctypes.CDLL(None).prctl, {*SIGNALS, signal.SIGCHLD}, time.time()
    signal.pthread_sigmask(signal.SIG_BLOCK, heard)
    prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    prctl(_PR_SET_PDEATHSIG, signal.SIGTERM, 0, 0, 0)
    if not (child := os.fork()):
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        return
    while os.getppid() == parent and signal.sigwait(heard) in (signal.SIGCHLD, signal.SIGUSR1):
        _reap_orphans(child)
        if _has_ended(child):
            break
    os.kill(child, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    _kill_the_rest()
    _remove_abandoned_files(started_at)
    os._exit(status if status >= 0 else 128 - status)


def send_launch(orders: Orders, command: list[str], environment: dict[str, str]) -> None:
    launch = marshal.dumps((vars(orders), command, environment))
    with open(orders.pipe, "wb", closefd=False) as pipe:
        pipe.write(len(launch).to_bytes(_SIZE_BYTES, "big") + launch)


def _read(pipe: int, count: int) -> bytes:
    data = b""
    while len(data) < count:
        if not (piece := os.read(pipe, count - len(data))):
            os._exit(0)  # there will be no launch
        data += piece
    return data


def main() -> None:
    parent, *command = sys.argv[1:]
    orders = None
    if command[0] == AWAIT_ORDERS:
        size = int.from_bytes(_read(pipe := int(command[1]), _SIZE_BYTES), "big")
        fields, command, environment = marshal.loads(_read(pipe, size))
        orders = Orders(**fields | {"pipe": pipe})
        os.environ.clear()
        os.environ.update(environment)
    os._exit(_keep(command, int(parent), orders))
