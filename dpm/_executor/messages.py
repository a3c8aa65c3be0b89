"""What the manager and the others tell each other. Tasks and results go through the dispatcher."""

from typing import Any, NamedTuple

from dpm._base import host_lists, networks
from dpm._base.host_lists import Hosts
from dpm._link import frames

VARIABLE = "DPM_FOREMAN"  # gives a new foreman the manager's address, and its own number


# From the caller to the manager.


class Settings(NamedTuple):
    """Its data sets up each new worker."""

    name: str
    is_name_chosen: bool
    least: int | None  # workers; None for a size that does not follow the queue
    most: int
    ranks: int
    hosts: Hosts
    sbatch_args: list[str] | None
    launched: list[Hosts]  # where each worker can be, if the user's launcher started them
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
    address: Any  # the fields of an Address


class Staffed(NamedTuple):
    """The first workers are ready."""


class Limit(NamedTuple):
    most: int


class Lost(NamedTuple):
    task: int
    reason: str
    appending: int | None  # the index of the call that had begun to append


class Broken(NamedTuple):
    reason: str
    code: int = 0  # of an error for the constructor to raise


# Between the manager and a foreman.


class Present(NamedTuple):
    """The first on a foreman's link."""


class Start(NamedTuple):
    worker: int


class Kill(NamedTuple):
    worker: int


class Ended(NamedTuple):
    worker: int
    status: int  # as Popen.returncode


# From a worker to the manager.


class Prepared(NamedTuple):
    processes: list[tuple[str, int]]  # the host and pid of each rank


class Unprepared(NamedTuple):
    problem: str  # the initializer's traceback


class Stuck(NamedTuple):
    """One rank has raised, and the others have not come back. It goes on to the caller.

    Its data is a pickled parcels.Failure.
    """

    worker: int
    task: int


class Appending(NamedTuple):
    """From a rank of a group. A worker of one process tells the dispatcher, which is quicker."""

    worker: int
    task: int
    note: str


class Resized(NamedTuple):
    """The answer to the shell."""

    sizes: tuple[int, int]


def note_append(index: int, path: str) -> bytes:
    return f"{index} {path}".encode(errors="replace")


frames.add_topics(vars())
