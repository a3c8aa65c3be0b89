"""How much more memory this process can take. A scheduler limits that by a control group."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

_MOST_SHARE = 0.5
# By a line's controllers in /proc/self/cgroup: the mount, the limit, the use, and its cached part.
_VERSIONS = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    "memory": (
        "sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file",
    ),
}


def _read_field(path: Path, name: str) -> int:
    return int(re.findall(rf"(?m)^{name}:? +(\d+)", path.read_text())[0])


def _room_in_groups(root: Path) -> Iterator[int]:
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, own = line.split(":", 2)
        if controllers in _VERSIONS:
            mount, limit, used, cached = _VERSIONS[controllers]
            for group in Path(own), *Path(own).parents:
                folder = root / mount / group.relative_to("/")
                with contextlib.suppress(OSError, ValueError, IndexError):  # it has no limit
                    room = int((folder / limit).read_text()) - int((folder / used).read_text())
                    yield room + _read_field(folder / "memory.stat", cached)


def can_spare(needed_bytes: int) -> bool:
    """Whether dpm may take that much, for what only saves time."""
    return needed_bytes <= count_bytes() * _MOST_SHARE


def count_bytes(root: Path = Path("/")) -> int:
    """Return 0 where the system does not tell."""
    try:
        available = 1024 * _read_field(root / "proc/meminfo", "MemAvailable")
        return min([available, *_room_in_groups(root)])
    except (OSError, IndexError):
        return 0
