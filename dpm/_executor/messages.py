"""What the manager and the others tell each other. Tasks and results go through the dispatcher."""

from typing import Any, NamedTuple

from dpm._base import host_lists, networks
from dpm._base.connections import Address
from dpm._base.host_lists import Hosts

VARIABLE = "DPM_FOREMAN"  # gives a new foreman the manager's address, and its own number


# From the caller to the manager.


class Settings(NamedTuple):
    name: str
    is_name_chosen: bool
    least: int | None  # workers; None for a size that does not follow the queue
    most: int
    ranks: int
    hosts: Hosts
    sbatch_args: list[str] | None
    launched: list[Hosts]  # where each worker can be, if the user's launcher started them
    setup: bytes  # for each new worker
    most_tasks: int  # of a worker, or 0

    @property
    def may_span_hosts(self) -> bool:
        is_far = self.sbatch_args is not None or bool(host_lists.far(self.hosts))
        return is_far or networks.is_asked_for()


class Tally(NamedTuple):
    held: int  # tasks that the caller has yet to send
    done: int


class Abandon(NamedTuple):
    tasks: list[int]


class Close(NamedTuple):
    is_urgent: bool


# From the manager to the caller.


class Opened(NamedTuple):
    name: str
    address: Address


class Started(NamedTuple):
    """The first workers are ready."""


class Limit(NamedTuple):
    most: int


class Lost(NamedTuple):
    task: int
    reason: str
    appending: int | None  # the index of the call that had begun to append


class Broken(NamedTuple):
    reason: str
    error: Exception | None = None  # for the constructor to raise


# Between the manager and a foreman.


class Start(NamedTuple):
    worker: int


class Kill(NamedTuple):
    worker: int


class Ended(NamedTuple):
    worker: int
    status: int  # as Popen.returncode


# From a worker to the manager.


class Ready(NamedTuple):
    processes: list[tuple[str, int]]  # the host and pid of each rank
    problem: str | None  # the initializer's traceback


class Stuck(NamedTuple):
    """One rank has raised, and the others have not come back. It goes on to the caller."""

    task: int
    failure: Any  # a parcels.Failure


class Appending(NamedTuple):
    """From a rank of a group. A worker of one process tells the dispatcher, which is quicker."""

    task: int
    note: bytes


def note_append(index: int, path: str) -> bytes:
    return f"{index} {path}".encode(errors="replace")
