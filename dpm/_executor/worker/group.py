"""MPI processes that are one worker. Rank 0 speaks for them, and is their foreman too."""

from __future__ import annotations

import contextlib
import math
import os
import socket
import time
from typing import TYPE_CHECKING, Any

from dpm import _core
from dpm._base import current, mpi_library
from dpm._base.connections import Address
from dpm._executor.messages import Ended, Ready, Stuck
from dpm._executor.worker import contact
from dpm._executor.worker.tasks import Result, Runner

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm, Request

_LONGEST_NAP = 5e-3
_FAILURE_SECONDS = 2.0  # that a rank which has raised waits for the others


def completes(request: Request, seconds: float = math.inf) -> bool:
    """Wait without using a core, and be late by no more than a tenth."""
    started = time.monotonic()
    while not request.Test():
        waited = time.monotonic() - started
        if waited > seconds:
            return False
        time.sleep(min(waited / 10, _LONGEST_NAP))
    return True


class Group:
    def __init__(self, comm: Intracomm, address: Address) -> None:
        self._plain, self._comm = comm, mpi_library.large(comm.py2f())
        self._address = address
        self._worker, self._runner = 0, Runner(0)

    def serve(self, foreman: int) -> None:
        """Be one worker after another, until the manager hangs up."""
        try:
            if self._comm.rank == 0:
                self._lead(foreman)
            while self._comm.rank and (order := self._share(None)):
                getattr(self, order[0])(*order[1:])
        finally:
            current.world = None

    def _share(self, order: Any) -> Any:
        if self._comm.size == 1:
            return order
        completes(self._comm.Ibarrier())
        return self._comm.bcast(order)

    def _do_together(self, *order: Any) -> Any:
        self._share(order)
        return getattr(self, order[0])(*order[1:])

    def _lead(self, foreman: int) -> None:
        with (
            contextlib.suppress(*contact.HANGUPS),
            contact.connect(self._address, "foreman", foreman) as manager,
        ):
            while True:
                number = manager.recv().worker
                with contact.connect(self._address, "worker", number) as link:
                    link.send(self._do_together("_set_up", number, link.recv_bytes()))
                    contact.take_frames(link, lambda *frame: self._do_together("_handle", *frame))
                manager.send(Ended(number, 0))
        self._share(None)

    def _gather(self, value: Any, task: int, failure: Any) -> list[Any]:
        """After a failure, the others may be waiting for this rank for ever."""
        if self._comm.size == 1:
            return [value]
        arrival = self._comm.Ibarrier()
        if failure and not completes(arrival, _FAILURE_SECONDS):
            with (
                contextlib.suppress(*contact.HANGUPS),
                contact.connect(self._address, "stuck", self._worker) as manager,
            ):
                manager.send(Stuck(task, failure))
        completes(arrival)
        return self._comm.gather(value) or []

    def _set_up(self, number: int, setup: bytes) -> Ready:
        self._worker, self._runner = number, Runner(number, self._comm.rank, self._comm.size)
        current.world = contact.WorkersWorld(self._plain.Dup())  # the initializer may keep it
        problem = self._runner.set_up(setup)
        reports = self._gather(((socket.gethostname(), os.getpid()), problem), 0, problem)
        problems = (problem for _, problem in reports if problem)
        return Ready([process for process, _ in reports], next(problems, None))

    def _handle(self, kind: int, number: int, payload: Any) -> Result | None:
        if kind != _core.TASK:
            self._runner.note(kind, number, payload)
            return None
        comm = self._plain.Dup()  # so that no task gets the messages of another
        current.world = contact.WorkersWorld(comm)
        values, failure, seconds = self._runner.run(payload)
        failure = next(filter(None, self._gather(failure, number, failure)), None)
        if comm:
            mpi_library.drop_strays(comm)
            comm.Free()
        return ([] if failure else values), failure, seconds


def main() -> None:
    address, number = contact.prepare_process()
    Group(mpi_library.load().COMM_WORLD, address).serve(number)
