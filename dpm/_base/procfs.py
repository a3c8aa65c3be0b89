"""Facts about this host's processes, where importing psutil would take too long."""

import os


def _status_of(pid: int) -> list[str]:
    """The fields after the name, which may itself hold spaces and brackets."""
    with open(f"/proc/{pid}/stat") as file:
        return file.read().rpartition(")")[2].split()


def parent_of(pid: int) -> int:
    """Raises OSError if there is no such process."""
    return int(_status_of(pid)[1])


def birth_of(pid: int) -> str | None:
    """What tells a living process from a later one with its pid."""
    try:
        state, *rest = _status_of(pid)
    except OSError:
        return None
    return None if state == "Z" else rest[18]  # the start, in ticks since the boot


def _own_view() -> str:
    """Name what pids and ticks mean here. A container has its own, under the same host's name."""
    links = "/proc/self/ns/pid", "/proc/self/ns/time"
    has_own_proc = os.readlink("/proc/self") == str(os.getpid())
    inodes = [os.stat(link).st_ino for link in links if os.path.exists(link)]
    return "_".join(map(str, inodes if has_own_proc else []))


def own_birth() -> str:
    return f"{_own_view()}_{birth_of(os.getpid())}"


def is_alive(pid: int, birth: str) -> bool | None:
    """Return None if this process cannot see the one whose ``own_birth`` that is."""
    view, _, ticks = birth.rpartition("_")
    return birth_of(pid) == ticks if view and view == _own_view() else None
