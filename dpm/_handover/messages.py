"""What the launches of a job, their supervisor and the shell say to each other.

A handover goes from top to bottom. The supervisor alone decides whether it has happened.

    old launch                  supervisor                  successor
    Request ------------------> starts the successor
    (computes on)               <-------------------------- Started, at its first dpm.run
    <-------------------------- Started
    Brief ------------------------------------------------> compares the call
                                <-------------------------- Ready
    <-------------------------- Go
    leaves the function
    Stopped ------------------> Parcel -------------------> fetches the data, enters the function
                                <-------------------------- Holding, before its first step
    exits <-------------------- Verdict ------------------> computes

After a failure at any point, the supervisor ends the successor, and only then lets the old launch
go on.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from dpm._base.host_lists import Hosts
    from dpm._data.history import Change
    from dpm._fingerprint.calls import Digests

SUPERVISOR = "supervisor"  # its inbox


class Terms(NamedTuple):
    """What a launch is told as it starts."""

    post: Any  # where, as post.reach takes it
    number: int
    is_successor: bool = False
    room: int | None = None  # the most members that it may have without a handover
    can_spawn: bool = True
    may_queue: bool = False  # whether a request for more may have to wait for hosts


# ---- To the supervisor, each from the launch with that number ----


class Standing(NamedTuple):
    """From the owner, whenever it changes."""

    number: int
    inbox: str | None  # the owner's, or None once its run has ended
    size: int
    hosts: Hosts  # those that are not drained
    size_limit: int
    can_spawn: bool
    saves: bool  # whether the run has checkpoints
    protection: Any = None  # for RunOptions


class Exiting(NamedTuple):
    """The script has been stopped, and its processes exit with 0 in place of that status."""

    number: int
    status: int


class Finished(NamedTuple):
    """A launch process has exited with 0."""

    number: int


class Request(NamedTuple):
    """It replaces any earlier one."""

    number: int
    size: int
    hosts: Hosts | None = None  # None: as the supervisor sees fit
    layout: Hosts | None = None  # the members on each host, unless they fill the slots in order
    inbox: str | None = None  # for Waiting and the Answer
    is_awaited: bool = False  # by the members, who then get Go in that inbox


class Withdrawal(NamedTuple):
    """A resize in place has replaced any request, except another's that names hosts."""

    number: int
    is_from_outside: bool = False  # and then it replaces those too


class Started(NamedTuple):
    number: int
    inbox: str


class Ready(NamedTuple):
    number: int


class Parcel(NamedTuple):
    """All of a job but its declared data, and where to fetch that."""

    store: dict[str, Any]  # its fields
    offer: bytes  # the core's
    size: int
    sent_at: float  # by the job's clock


class Stopped(NamedTuple):
    number: int
    inbox: str
    parcel: bytes | str  # pickled, for only the job's processes can open it; or why there is none
    size: int  # that the job has, or is growing to


class Holding(NamedTuple):
    number: int
    change: Change


class Failed(NamedTuple):
    """From a successor, which then waits to be ended."""

    number: int
    reason: str


class Reminder(NamedTuple):
    """From anyone who has waited long: a shared folder can vanish, with the messages in it."""

    inbox: str
    if_unknown: Any  # to be sent there if the question itself was lost


# ---- From the supervisor ----


class Go(NamedTuple):
    """The successor is ready."""


class CalledOff(NamedTuple):
    """It no longer is."""


class Waiting(NamedTuple):
    text: str | None  # None: for nothing any more


class Refit(NamedTuple):
    """Do as for ``dpm resize --hosts``."""

    size: int
    hosts: Hosts


class Verdict(NamedTuple):
    refusal: str | None  # None: the successor has the job
    size: int = 0  # that the successor is to ask for, since the job was resized as it started


class Answer(NamedTuple):
    """The end of a request. If it was met, no process of the old launch is left."""

    refusal: str | None
    change: Change | None = None
    hosts: Hosts = {}  # noqa: RUF012 (never changed)
    supervisor: str = ""  # its host
    is_fault: bool = True  # or the request was only overtaken, as by a signal


LOST = "a message was lost from the shared folder"
OVERTAKEN = "the job was handed over meanwhile; ask again"


# ---- From the old owner to the successor ----


class Brief(NamedTuple):
    name: str
    seconds: float  # for which the job has run
    clock: float  # the job's
    wall_clock: float
    call: Digests | None
    earlier_runs: list[tuple[Digests | None, bytes]]  # each with its pickled outcome
    outline: dict[str, Any] = {}  # noqa: RUF012 (of the store, and never changed)
