"""What a cluster and its members say to each other, pickled, after authentication.

The cluster sends one command at a time to every member. It is over when each member of the world,
as it is by then, has answered with ``Done``.
"""

from typing import Any, NamedTuple

from dpm._control.status import ResizeRequest

VARIABLE = "DPM_CLUSTER"  # tells the launch where its cluster is
# Each process has a connection for each. Signals get through while a command runs.
ROLES = ("stdout", "stderr", "signals", "messages")

Bundle = dict[str, Any]  # by MIME type


class Cell(NamedTuple):
    source: str
    filename: str
    definitions: dict[str, bytes]  # the caller's functions and classes that it names
    ranks: frozenset[int] | None
    is_setup: bool
    key: str  # it replaces set-up code with the same key
    is_rich: bool  # the caller can show pictures


class Call(NamedTuple):
    parcel: bytes
    is_rich: bool


class Get(NamedTuple):
    name: str


class Put(NamedTuple):
    name: str
    parcel: bytes


class Resize(NamedTuple):
    request: ResizeRequest | None  # None: as the members have planned


class Close(NamedTuple):
    """The last command."""


Work = Cell | Call | Get | Put | Resize | Close | None


class Update(NamedTuple):
    """What the caller has set in its modules and its interpreter. It comes before a command."""

    parcel: bytes
    initializer: bytes  # a parcel, or empty


class Command(NamedTuple):
    number: int
    work: Work


# ---- Signals, each for the command with that number ----


class Stop(NamedTuple):
    number: int
    is_forced: bool  # also wherever Python code is running, not only between steps
    by_person: bool  # or because a member failed


class Forwarded(NamedTuple):
    number: int
    generation: int
    request: ResizeRequest


# ---- From the members, beside the reports for the status ----


class Entered(NamedTuple):
    rank: int


class Value(NamedTuple):
    rank: int
    pickled: bytes | None  # None: there is no such variable


class Shown(NamedTuple):
    bundle: Bundle
    is_last: bool  # made as the command ended


class Failed(NamedTuple):
    rank: int
    size: int
    traceback: str
    refusal: BaseException | None  # to be raised as it is
    is_interrupt: bool
    is_fatal: bool  # declared data is gone


class Dropped(NamedTuple):
    """Set-up code failed after a resize, and the members go on without it."""

    rank: int
    report: str


class Done(NamedTuple):
    size: int
    verdict: BaseException | None  # such as members out of step


class Bye(NamedTuple):
    """This process is about to exit, so the end of its connections is no death."""
