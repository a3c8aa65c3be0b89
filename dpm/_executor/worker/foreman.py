"""A host's foreman, which forks the workers of one process each, and says how they ended.

It has imported dpm and NumPy but nothing of the user's, and has not started MPI.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import signal
import socket
import sys
from multiprocessing.connection import Connection
from typing import Any

from dpm import _core
from dpm._base import connections, current
from dpm._base.environment import for_new_job
from dpm._executor.messages import Ended, Prepared, Present, Start, Unprepared, note_append
from dpm._executor.worker import contact
from dpm._executor.worker.tasks import Runner
from dpm._link import frames

_PR_SET_PDEATHSIG = 1
_ENDED_AND_KEPT = os.WEXITED | os.WNOHANG | os.WNOWAIT  # so that its pid is not used again yet


def _work(address: connections.Address, number: int) -> None:
    if generator := sys.modules.get("numpy.random"):
        generator.seed()

    def tell_of_append(index: int, path: str) -> None:
        stream.send(_core.APPENDING, 0, 0, b"", [note_append(index, path)])

    def handle(kind: int, task: int, payload: Any) -> Any:
        return runner.run(payload) if kind == _core.TASK else runner.note(kind, task, payload)

    current.world, runner = contact.WorkersWorld(), Runner(number, tell_of_append)
    with contextlib.suppress(*contact.HANGUPS), contact.ask_for_work(address, number) as link:
        problem = runner.set_up(link.recv_bytes())
        frames.send(
            link,
            Unprepared(problem) if problem else Prepared([(socket.gethostname(), os.getpid())]),
        )
        contact.take_frames(stream := _core.create_stream(link.fileno(), True), handle)


def _kill(pid: int) -> None:
    """End a worker, and the programs that its tasks have started."""
    for kill in os.kill, os.killpg:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)


def _oversee(manager: Connection[Any, Any]) -> int | None:
    """Return in each new worker with its number, and here once the manager has hung up."""
    workers: dict[int, int] = {}  # by pid
    ended, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    foreman, poller = os.getpid(), select.poll()
    for descriptor in ended, manager.fileno():
        poller.register(descriptor, select.POLLIN)
    try:
        while True:
            if ended in dict(poller.poll()):
                os.read(ended, 4096)
                while workers and (child := os.waitid(os.P_ALL, 0, _ENDED_AND_KEPT)):
                    _kill(child.si_pid)
                    status = os.waitstatus_to_exitcode(os.waitpid(child.si_pid, 0)[1])
                    frames.send(manager, Ended(workers.pop(child.si_pid), status))
            elif not isinstance(order := frames.receive(manager).message, Start):
                for pid in [pid for pid, number in workers.items() if number == order.worker]:
                    _kill(pid)
            elif pid := os.fork():
                workers[pid] = order.worker
            else:
                os.setpgid(0, 0)
                ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
                workers.clear()
                return order.worker if os.getppid() == foreman else None
    except contact.HANGUPS:
        return None
    finally:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.set_wakeup_fd(-1)
        os.close(ended)
        os.close(wakeup)
        for pid in workers:
            _kill(pid)


def main() -> None:
    address, number = contact.prepare_process()
    # On another host a launcher has started this, but a task's MPI must not look for that job.
    kept = for_new_job()
    for name in list(os.environ):
        if name not in kept or name.startswith(("SLURM_STEP_", "PMI_", "PMIX_RANK", "HYDI_")):
            del os.environ[name]
    worker = None
    with contextlib.suppress(*contact.HANGUPS), contact.open_link(address, number) as link:
        frames.send(link, Present())
        worker = _oversee(link)
    if worker is None:
        os._exit(0)  # it has nothing to tidy, and a shutdown waits for it
    _work(address, worker)
