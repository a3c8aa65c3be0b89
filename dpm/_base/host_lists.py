"""Lists of hosts: from arguments, and from a hostfile."""

from __future__ import annotations

import contextlib
import getpass
import itertools
import math
import os
import re
import socket
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from dpm._base import checks
from dpm._base.errors import refusal
from dpm._base.stderr import say

Hosts = dict[str, int]  # each with its slots, in order

NAME = re.compile(r"\w(?:[\w.-]{0,251}\w)?", re.ASCII)
_IPV6_LOOPBACK = r"::1|\[::1\]|(?:0+:){7}0*1"
_LOOPBACK = re.compile(  # as is_loopback in csrc/core/pool/hosts.c
    rf"localhost[46]?(\.localdomain[46]?)?|ip6-(localhost|loopback)|127(\.\d+){{1,3}}|{_IPV6_LOOPBACK}",
    re.IGNORECASE,
)
_MOST_SLOTS = 999_999
_SLOTS = r"(?P<slots>0{0,9}[1-9]\d{0,5})"  # 1 to _MOST_SLOTS
_ENTRY = re.compile(
    rf"(?:(?P<user>\w[\w.-]*)@)?(?P<name>{_IPV6_LOOPBACK}|{NAME.pattern})(?::{_SLOTS})?", re.ASCII
)
_SETTING = re.compile(rf"(?P<key>slots|count|cpu|max[_-]slots)={_SLOTS}", re.ASCII | re.IGNORECASE)
_FORMS = "a host is a name, or a name and its slots as in node:4, or a range as in node[01-04]:4"
_RANGE = re.compile(r"\[((?:\d{1,9}(?:-\d{1,9})?, ?)*\d{1,9}(?:-\d{1,9})?)\]", re.ASCII)
_COMMA = re.compile(r",(?![\d, -]{0,100000}\])")  # but not within a range
_MOST_IN_RANGE = 100_000

NODE_NAMES = "DPM_NODE_NAMES"  # as in n1=host1,n2=host2
# By Slurm's name for a node, its host's own, where the two differ. dpm goes by the latter.
hosts_of_nodes = dict(
    it.split("=") for it in os.environ.get(NODE_NAMES, "").split(",") if "=" in it
)


class _Entry(NamedTuple):
    name: str  # "localhost" for every loopback address
    slots: int | None
    user: str | None = None


class _Index:
    """Finds a host among names. "node" and "node.example.org" are one host, in any case."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self._whole: dict[str, str] = {}
        self._short: dict[str, str] = {}
        for name in names:
            self.add(name)

    def add(self, name: str) -> str:
        self._whole.setdefault(name.lower(), name)
        self._short.setdefault(name.lower().partition(".")[0], name)
        return name

    def find(self, name: str) -> str | None:
        whole, short = name.lower(), name.lower().partition(".")[0]
        return self._whole.get(whole) or self._whole.get(short) or self._short.get(whole)


def _numbers_in(ranges: str) -> list[tuple[range, int]]:
    """Each with the digits to which its numbers are padded."""
    ends = [part.strip().split("-") for part in ranges.split(",")]
    return [(range(int(it[0]), int(it[-1]) + 1), len(it[0])) for it in ends]


def _expand_ranges(text: str) -> list[str]:
    parts = _RANGE.split(text)  # every other one is what stood in brackets
    spans = [_numbers_in(it) for it in parts[1::2]]
    if not all(numbers for each in spans for numbers, _ in each):
        raise refusal(ValueError(f"the range in {text!r:.200} must go upwards"))
    if math.prod(sum(len(numbers) for numbers, _ in each) for each in spans) > _MOST_IN_RANGE:
        raise refusal(ValueError(f"{text!r:.200} names more than {_MOST_IN_RANGE:,} hosts"))
    choices = [[part] for part in parts]
    choices[1::2] = [[f"{n:0{width}}" for numbers, width in it for n in numbers] for it in spans]
    return list(map("".join, itertools.product(*choices)))


def expand(text: str) -> list[str]:
    """Split a list as Slurm writes it, such as ``a,n[01-04,07]``."""
    return [name for part in _COMMA.split(text) for name in _expand_ranges(part.strip())]


def is_loopback(name: str) -> bool:
    return bool(_LOOPBACK.fullmatch(name))


def node_of(host: str) -> str:
    """Return Slurm's name for it."""
    return {its_host: node for node, its_host in hosts_of_nodes.items()}.get(host, host)


def name_nodes(hosts: Iterable[str]) -> dict[str, str]:
    """Return the variable from which another process learns Slurm's names for these, if any."""
    wanted = set(hosts)
    pairs = [f"{node}={host}" for node, host in hosts_of_nodes.items() if host in wanted]
    return {NODE_NAMES: ",".join(pairs)} if pairs else {}


def _read_entry(text: str) -> _Entry | None:
    if not (found := _ENTRY.fullmatch(text)):
        return None
    name = "localhost" if is_loopback(found["name"]) else found["name"]
    name = hosts_of_nodes.get(name, name)
    return _Entry(name, int(found["slots"]) if found["slots"] else None, found["user"])


def _own_name(entry: _Entry) -> str:
    return socket.gethostname() if entry.name == "localhost" else entry.name


def _sum(listed: Iterable[_Entry]) -> Hosts:
    hosts: Hosts = {}
    index = _Index()
    for entry in listed:
        name = index.find(_own_name(entry)) or index.add(_own_name(entry))
        hosts[name] = min(hosts.get(name, 0) + (entry.slots or 1), _MOST_SLOTS)
    return hosts


def _mention_users(listed: list[_Entry], remark: Callable[[str], None] = say) -> None:
    """Open MPI takes a user's name only from a hostfile, and dpm gives it a list."""
    own, here = None, _Index([socket.gethostname()])
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        own = getpass.getuser()
    for entry in listed:
        if entry.user not in (None, own) and not here.find(_own_name(entry)):
            remark(
                f"the user in {entry.user}@{entry.name} is not passed on, nor is any other: ssh "
                f"chooses. To log in there as {entry.user}, put `Host {entry.name}` and "
                f"`User {entry.user}` in ~/.ssh/config"
            )
            return


def not_among(hosts: Hosts, known: Collection[str]) -> list[str]:
    index = _Index(known)
    return [name for name in hosts if not index.find(name)]


def far(hosts: Hosts) -> list[str]:
    return not_among(hosts, [socket.gethostname()])


def spell(hosts: Hosts) -> str:
    return ",".join(f"{name}:{slots}" for name, slots in hosts.items())


def _read_argument(value: Any) -> list[_Entry]:
    texts = [value] if isinstance(value, str) or not isinstance(value, Iterable) else value
    listed = []
    for part in (part for text in texts for part in expand(checks.text(text, "a host"))):
        if (entry := _read_entry(part)) is None:
            raise refusal(ValueError(f"{_FORMS}, not {part!r}"))
        if entry.name.isdigit():
            advice = "Write slots without a comma, as in node:1024, and numbers as in node[1,2]"
            raise refusal(ValueError(f"{part!r} is a number and no host. {advice}"))
        listed.append(entry)
    return listed


def entries(value: Any) -> list[str]:
    """Check a ``hosts=`` argument, which is text with commas or several such, for the core."""
    return [f"{name}:{slots}" if slots else name for name, slots, _ in _read_argument(value)]


def parse(value: Any) -> Hosts:
    listed = _read_argument(value)
    _mention_users(listed)
    return _sum(listed)


def _read_line(line: str) -> _Entry | None:
    first, *rest = re.sub(r" ?([=:]) ?", r"\1", " ".join(line.split())).split()
    entry, settings = _read_entry(first), [_SETTING.fullmatch(word) for word in rest]
    if entry is None or entry.name.isdigit() or not all(settings):
        return None
    counts = [entry.slots] if entry.slots else []
    limits: list[int] = []
    for found in filter(None, settings):
        (limits if "max" in found["key"].lower() else counts).append(int(found["slots"]))
    return None if len(counts) > 1 else entry._replace(slots=next(iter(counts + limits), None))


def read_file(path: str) -> Hosts:
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read the hostfile {path}: {error.strerror}") from None
    return read_bytes(content, f"the hostfile {path}")


def read_bytes(hostfile: bytes, origin: str, remark: Callable[[str], None] = say) -> Hosts:
    """Read what a hostfile holds. Errors and remarks call it ``origin``."""
    try:
        text = hostfile.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{origin} is not UTF-8 text; save it as that") from None
    listed: list[_Entry] = []
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        if not (content := line.partition("#")[0].strip()):
            continue
        try:
            found = [_read_line(it) for it in _expand_ranges(content)]
        except ValueError as error:
            raise ValueError(f"{origin}, line {number}: {error}") from None
        if not all(found):
            raise ValueError(
                f"{origin}, line {number}: cannot read {line.strip()!r:.200}. A line has one host: "
                "`node`, `node:4` or `node slots=4`"
            )
        listed += filter(None, found)
    if not (hosts := _sum(listed)):
        raise ValueError(f"{origin} names no host")
    _mention_users(listed, remark)
    bare = [_own_name(it) for it in listed if not it.slots and hosts.get(_own_name(it)) == 1]
    if bare:
        more = f" and {len(bare) - 1} more" * (len(bare) > 1)
        remark(
            f"{origin} gives no number for {bare[0]}{more}. Such a host has 1 slot here, where "
            f"Open MPI would count its cores: write `{bare[0]} slots=N`"
        )
    return hosts
