"""Facts about this host's processes, where importing psutil would take too long."""

from pathlib import Path


def _status_of(pid: int) -> list[str]:
    """The fields after the name, which may itself hold spaces and brackets."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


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
