"""Lists of hosts: from arguments, from a hostfile, and from Slurm."""

from __future__ import annotations

import os
import re
import socket
import subprocess
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from . import _checks
from ._errors import Error, refusal

Hosts = dict[str, int]  # each with its slots, in order
KEEP, DRAIN, FIT = range(3)  # dpm_refit

_NAME = r"(?P<name>\w(?:[\w.-]{0,251}\w)?)"
_SLOTS = r"(?P<slots>0*[1-9]\d{0,5})"
_ENTRY = re.compile(rf"{_NAME}(?::{_SLOTS})?", re.ASCII)
_SETTING = re.compile(rf"(?P<key>slots|count|cpu|max[_-]slots)={_SLOTS}", re.ASCII | re.IGNORECASE)
_FORMS = "a host is a name, or a name and its slots as in node:4"


def _add(hosts: Hosts, name: str, slots: int) -> None:
    name = socket.gethostname() if name.lower() == "localhost" else name
    name = next((known for known in hosts if is_same(known, name)), name)
    hosts[name] = hosts.get(name, 0) + slots


def is_same(a: str, b: str) -> bool:
    """Whether two names are one host's, as "node" and "node.example.org" are."""
    short, long = sorted((a.lower(), b.lower()), key=len)
    return short in (long, long.partition(".")[0])


def not_among(hosts: Hosts, known: Collection[str]) -> list[str]:
    return [name for name in hosts if not any(is_same(name, other) for other in known)]


def far(hosts: Hosts) -> list[str]:
    return not_among(hosts, [socket.gethostname()])


def spell(hosts: Hosts) -> str:
    return ",".join(f"{name}:{slots}" for name, slots in hosts.items())


def entries(value: Any) -> list[str]:
    """Check a ``hosts=`` argument: text with commas, or several such."""
    texts = [value] if isinstance(value, str) or not isinstance(value, Iterable) else value
    listed = [part.strip() for text in texts for part in _checks.text(text, "a host").split(",")]
    for entry in listed:
        if not _ENTRY.fullmatch(entry):
            raise refusal(ValueError(f"{_FORMS}, not {entry!r}"))
    return listed


def parse(value: Any) -> Hosts:
    hosts: Hosts = {}
    for entry in entries(value):
        name, _, slots = entry.partition(":")
        _add(hosts, name, int(slots or 1))
    return hosts


def _read_line(line: str) -> tuple[str, int] | None:
    first, *rest = re.sub(r"\s*([=:])\s*", r"\1", line).split()
    entry, settings = _ENTRY.fullmatch(first), [_SETTING.fullmatch(word) for word in rest]
    if entry is None or not all(settings):
        return None
    counts = [found["slots"] for found in settings if found and "max" not in found["key"].lower()]
    counts += [entry["slots"]] if entry["slots"] else []
    return None if len(counts) > 1 else (entry["name"], int(counts[0]) if counts else 1)


def read_file(path: str) -> Hosts:
    try:
        text = Path(path).read_text("utf-8-sig")
    except OSError as error:
        raise ValueError(f"cannot read the hostfile {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"the hostfile {path} is not UTF-8 text; save it as that") from None
    hosts: Hosts = {}
    for number, line in enumerate(text.split("\n"), 1):
        if not (content := line.partition("#")[0].strip()):
            continue
        if (entry := _read_line(content)) is None:
            raise ValueError(
                f"{path}, line {number}: cannot read {line.strip()!r:.200}. A line has one host: "
                "`node`, `node:4` or `node slots=4`"
            )
        _add(hosts, *entry)
    if not hosts:
        raise ValueError(f"the hostfile {path} names no host")
    return hosts


def allocated() -> Hosts:
    """Return the nodes of the Slurm allocation that this process is in, with their tasks."""
    nodes, tasks = os.environ.get("SLURM_JOB_NODELIST"), os.environ.get("SLURM_TASKS_PER_NODE")
    if not nodes or not tasks:
        return {}
    counts = [  # as in 4(x2),1
        int(count)
        for count, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", tasks)
        for _ in range(int(times or 1))
    ]
    own = os.environ.get("SLURMD_NODENAME")  # which need not be the host's name
    expand = ["scontrol", "show", "hostnames", nodes]  # a container may lack it
    try:
        names = [nodes] if nodes == own else subprocess.check_output(expand, text=True).split()
        names = [socket.gethostname() if name == own else name for name in names]
        return dict(zip(names, counts, strict=True))
    except (OSError, subprocess.CalledProcessError, ValueError) as error:
        raise Error(
            f"cannot read Slurm's allocation of {tasks} tasks on {nodes} ({error}); name the hosts"
        ) from None


def forget_allocation() -> None:
    """Keep what this process launches on this host, which may be outside the allocation."""
    for name in [name for name in os.environ if name.startswith(("SLURM_", "SLURMD_"))]:
        del os.environ[name]
