"""MPI processes that are one worker. Rank 0 speaks for them, and is their foreman too."""

from __future__ import annotations

import contextlib
import os
import pickle
import socket
from typing import TYPE_CHECKING, Any

from dpm import _core
from dpm._base import current, mpi_library
from dpm._base.connections import Address
from dpm._executor.messages import (
    Appending,
    Ended,
    Prepared,
    Present,
    Stuck,
    Unprepared,
    note_append,
)
from dpm._executor.parcels import Result
from dpm._executor.waiting import completes
from dpm._executor.worker import contact
from dpm._executor.worker.tasks import Runner
from dpm._link import frames

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_FAILURE_SECONDS = 2.0  # that a rank which has raised waits for the others


class Group:
    def __init__(self, comm: Intracomm, address: Address) -> None:
        self._plain, self._comm = comm, mpi_library.large(comm.py2f())
        self._address = address
        self._worker = self._task = 0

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
            contact.open_link(self._address, foreman) as manager,
        ):
            frames.send(manager, Present())
            while True:
                number = frames.receive(manager).message.worker
                with contact.ask_for_work(self._address, number) as link:
                    frames.send(link, self._do_together("_set_up", number, link.recv_bytes()))
                    stream = _core.create_stream(link.fileno(), True)
                    contact.take_frames(stream, lambda *frame: self._do_together("_handle", *frame))
                    del stream
                frames.send(manager, Ended(number, 0))
        self._share(None)

    def _gather(self, value: Any, task: int, failure: Any) -> list[Any]:
        """After a failure, the others may be waiting for this rank for ever."""
        if self._comm.size == 1:
            return [value]
        arrival = self._comm.Ibarrier()
        if failure and not completes(arrival, _FAILURE_SECONDS):
            with (
                contextlib.suppress(*contact.HANGUPS),
                contact.open_link(self._address, 0) as manager,
            ):
                if task:
                    frames.send(manager, Stuck(self._worker, task), pickle.dumps(failure))
                else:
                    frames.send(manager, Unprepared(failure))
        completes(arrival)
        return self._comm.gather(value) or []

    def _tell_of_append(self, index: int, path: str) -> None:
        with contact.open_link(self._address, 0) as manager:
            frames.send(
                manager, Appending(self._worker, self._task, note_append(index, path).decode())
            )
            frames.receive(manager)

    def _set_up(self, number: int, setup: bytes) -> Prepared | Unprepared:
        self._worker = number
        self._runner = Runner(number, self._tell_of_append, self._comm.rank, self._comm.size)
        current.world = contact.WorkersWorld(self._plain.Dup())  # the initializer may keep it
        problem = self._runner.set_up(setup)
        reports = self._gather(((socket.gethostname(), os.getpid()), problem), 0, problem)
        failed = (Unprepared(problem) for _, problem in reports if problem)
        return next(failed, None) or Prepared([process for process, _ in reports])

    def _handle(self, kind: int, number: int, payload: Any) -> Result | None:
        if kind != _core.TASK:
            self._runner.note(kind, number, payload)
            return None
        comm = self._plain.Dup()  # so that no task gets the messages of another
        current.world = contact.WorkersWorld(comm)
        self._task = number
        result = self._runner.run(payload)
        failure = next(filter(None, self._gather(result.failure, number, result.failure)), None)
        if comm:
            mpi_library.drop_strays(comm)
            comm.Free()
        return Result(failure=failure) if failure else result


def main() -> None:
    address, number = contact.prepare_process()
    Group(mpi_library.load().COMM_WORLD, address).serve(number)
