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
from dpm._base.user_files import file_of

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
    return {it for it in signal.valid_signals() if mask >> (it - 1) & 1}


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


def _inherit_signals(ignored: set[int]) -> None:
    """They stay blocked. Any that are pending were sent before this was a newcomer."""
    while signal.sigtimedwait(signal.valid_signals(), 0):
        pass
    ignored |= {signal.SIGPIPE, signal.SIGXFSZ}  # as by Python
    for number in ignored:
        signal.signal(number, signal.SIG_IGN)
    for number in _list_ignored("self") - ignored:
        is_interrupt = number == signal.SIGINT
        signal.signal(number, signal.default_int_handler if is_interrupt else signal.SIG_DFL)


def _inherit_streams(streams: list[int]) -> None:
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    stdout: Any = sys.stdout
    if stdout.isatty() and not stdout.write_through:
        stdout.reconfigure(line_buffering=True)


class Likeness:
    """Made in the warm process after its imports. ``early`` are the variables of its command."""

    def __init__(self, early: dict[str, str]) -> None:
        self._early, self._variables = early, read_environment("self")
        self._facts = _describe(os.getpid())
        files = map(file_of, list(sys.modules.values()))
        self._files = [os.fsencode(it) for it in files if it and os.path.exists(it)]
        self._dates = self._date_files()

    def _date_files(self) -> list[int]:
        return [os.stat(it).st_ctime_ns for it in self._files]

    def _is_like(self, stub: int, variables: dict[str, str]) -> bool:
        differing = {name for name, _ in variables.items() ^ self._variables.items()}
        differing -= {*variables.get(mpi_library.SETTINGS_LIST, "").split(",")}
        return (
            not any(it.startswith(_READ_AT_START) and not is_own(it, False) for it in differing)
            and len(os.listdir(f"/proc/{stub}/fd")) == _STUBS_DESCRIPTORS
            and _describe(stub) == self._facts
            and self._date_files() == self._dates
        )

    def take_place(self, stub: int, streams: list[int]) -> bool:
        """In a fork, become what the stub's command would be. Return False if that is in doubt."""
        variables = read_environment(stub) | self._early
        if not self._is_like(stub, variables):
            return False
        _inherit_signals(_list_ignored(stub))
        os.setpgid(0, os.getpgid(stub))
        os.umask(_read_field(stub, b"Umask", 8))
        _inherit_streams(streams)
        for name in os.environ.keys() - variables.keys():
            del os.environ[name]
        os.environ.update(variables)
        return True
