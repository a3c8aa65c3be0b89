"""What a process inherits, so that a fork of the warm process can take the place of a stub.

The fork takes over what differs for each newcomer. All else must be alike already.
"""

import contextlib
import os
import re
import signal
import sys
from typing import Any

from dpm._base import mpi_library
from dpm._base.environment import is_own

_STATUS = re.compile(
    rb"^(?:Uid|Gid|Groups|Cap\w+|NoNewPrivs|Seccomp\w*|THP_enabled|Cpus_allowed|Mems_allowed):.*",
    re.MULTILINE,
)
_LINKS = "root", "ns/mnt", "ns/net", "ns/pid", "ns/ipc", "ns/uts", "ns/user", "ns/time"
# The loader, the C library, and the import of dpm read these before the owner's are adopted.
_READ_AT_START = "DPM_", "LD_", "GLIBC_", "MALLOC_", "UCX_"
_STUBS_DESCRIPTORS = 5  # its streams, its socket and its signals


def _read(process: int | str, name: str, most: int = -1) -> bytes:
    with open(f"/proc/{process}/{name}", "rb", buffering=0) as file:
        return file.read(most)


def read_environment(process: int | str) -> dict[str, str]:
    """Return the one with which it was started."""
    pairs = (it.partition("=") for it in os.fsdecode(_read(process, "environ")).split("\0"))
    return {name: value for name, _, value in pairs if name}


def _read_field(process: int | str, name: bytes, base: int) -> int:
    return int(_read(process, "status").partition(b"\n%b:" % name)[2].split()[0], base)


def _list_ignored(process: int | str) -> set[int]:
    mask = _read_field(process, b"SigIgn", 16)
    return {it for it in range(1, signal.NSIG) if mask >> (it - 1) & 1}


def _describe(pid: int) -> list[Any]:
    facts: list[Any] = [os.getsid(pid), os.getpriority(os.PRIO_PROCESS, pid)]
    facts += os.sched_getscheduler(pid), _STATUS.findall(_read(pid, "status"))
    facts += [_read(pid, it) for it in ("limits", "cgroup", "oom_score_adj")]
    with contextlib.suppress(FileNotFoundError):  # of a kernel that lacks them
        facts.append(_read(pid, "numa_maps", 64).split()[1])  # the policy for memory
    with contextlib.suppress(FileNotFoundError):
        for link in _LINKS:
            facts.append(os.readlink(f"/proc/{pid}/{link}"))
    return facts


class Likeness:
    """The warm process's side of the comparison. ``early`` are the variables of the command."""

    def __init__(self, early: dict[str, str]) -> None:
        self._early, self._variables = early, read_environment("self")
        self._facts, self._ignored = _describe(os.getpid()), _list_ignored("self")

    def compare(self, stub: int) -> "Inheritance | None":
        variables = read_environment(stub) | self._early
        settings = variables.get(mpi_library.SETTINGS_LIST, "").split(",")
        differing = {name for name, _ in variables.items() ^ self._variables.items()}
        if (
            any(
                it.startswith(_READ_AT_START) and not is_own(it, False)
                for it in differing - {*settings}
            )
            or len(os.listdir(f"/proc/{stub}/fd")) != _STUBS_DESCRIPTORS
            or _describe(stub) != self._facts
        ):
            return None
        return Inheritance(stub, variables, self._ignored)


class Inheritance:
    def __init__(self, stub: int, variables: dict[str, str], ignored_here: set[int]) -> None:
        self._variables, self._group = variables, os.getpgid(stub)
        self._umask, self._ignored = _read_field(stub, b"Umask", 8), _list_ignored(stub)
        self._ignored |= {signal.SIGPIPE, signal.SIGXFSZ}  # as by Python
        self._heeded = ignored_here - self._ignored

    def take(self, streams: list[int]) -> None:
        """In the fork. Its signals stay blocked."""
        os.setpgid(0, self._group)
        os.umask(self._umask)
        for number in self._ignored:
            signal.signal(number, signal.SIG_IGN)
        for number in self._heeded:
            is_interrupt = number == signal.SIGINT
            signal.signal(number, signal.default_int_handler if is_interrupt else signal.SIG_DFL)
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
            os.close(stream)
        stdout: Any = sys.stdout
        if stdout.isatty() and not stdout.write_through:
            stdout.reconfigure(line_buffering=True)
        for name in os.environ.keys() - self._variables.keys():
            del os.environ[name]
        os.environ.update(self._variables)
