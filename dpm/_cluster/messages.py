"""What a cluster and its members say to each other, pickled. All but commands go by their links.

The cluster sends one command at a time to every member. It is over when each member of the world,
as it is by then, has answered with ``Done``.
"""

from typing import Any, NamedTuple

from dpm import _core
from dpm._checkpoint.loading import Settings
from dpm._cluster.wire import Packed
from dpm._link import frames
from dpm._link.messages import ResizeRequest
from dpm._shipping.modules import Version

VARIABLE = "DPM_CLUSTER"  # tells the launch where its cluster is
# Each process has a connection for each. Its link reads signals, also while a command runs, and
# writes messages.
ROLES = ("stdout", "stderr", "signals", "messages")
# The answers to a process's connection for messages, unless that is the address of a relay.
STAY, START_RELAY, AWAIT_RELAY = "stay", "start a relay", "await the relay"

PICKLED = frames.encode(_core.UNASKED, frames.Done())  # and then a list of messages

Bundle = dict[str, Any]  # by MIME type


class Cell(NamedTuple):
    source: str
    filename: str
    code: bytes  # marshalled: its body, and any last expression whose value is to show
    definitions: dict[str, bytes]  # the caller's functions and classes that it names
    ranks: frozenset[int] | None
    is_setup: bool
    key: str  # it replaces set-up code with the same key
    is_identified: bool  # the front end gave the key, so an edited cell has the same one
    is_rich: bool  # the caller can show pictures


class Call(NamedTuple):
    parcel: Packed
    is_rich: bool
    schedule: dict[tuple[str, int], int]
    policy: bytes  # a parcel of the user's function, or empty
    built_in_policy: Any  # for the supervisor, as _policies/flags.py gives it
    checkpoints: Settings | None


class Get(NamedTuple):
    name: str


class Put(NamedTuple):
    name: str
    parcel: Packed

    @property
    def key(self) -> str:
        return f"cluster[{self.name!r}]"


class Restore(NamedTuple):
    """After a restart, the fields of the old members' prelude."""

    steps: list[Cell | Put]
    definitions: dict[str, bytes]


class Resize(NamedTuple):
    request: ResizeRequest | None  # None: as the members have planned


class Close(NamedTuple):
    """The last command."""


Work = Cell | Call | Get | Put | Restore | Resize | Close | None


class Update(NamedTuple):
    """What the caller has set in its modules and its interpreter. It comes before a command."""

    parcel: bytes
    initializer: bytes  # a parcel, or empty
    versions: dict[str, Version]  # of the modules


class Command(NamedTuple):
    number: int
    work: Work


# ---- Signals, each for the command with that number ----


class Stop(NamedTuple):
    number: int
    is_forced: bool  # also wherever Python code is running, not only between steps
    by_person: bool  # or because a member failed


class Peek(NamedTuple):
    """A Get that waits behind that job, and can be answered between its steps."""

    number: int
    ticket: int  # the number of the Get
    name: str


class Complete(NamedTuple):
    """For rank 0, at any time: which attributes has that object, or which variables are there?"""

    ticket: int
    path: list[str]


# ---- From the members, beside the reports for the status ----


class Entered(NamedTuple):
    rank: int


WHOLE = -1  # in place of a rank, for declared data that was gathered


class Peeked(NamedTuple):
    ticket: int
    pickled: Packed


class Completions(NamedTuple):
    ticket: int
    names: list[str]


class Value(NamedTuple):
    rank: int
    pickled: Packed | None  # None: there is no such variable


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
    missing_name: str | None  # of a NameError


class Dropped(NamedTuple):
    """Set-up code failed when it ran again, and the members go on without it."""

    key: str
    rank: int
    report: str


class Done(NamedTuple):
    size: int
    verdict: BaseException | None  # such as members out of step


class Bye(NamedTuple):
    """This process is about to exit, so the end of its connections is no death."""
