"""The CPU and the memory that a job's processes use."""

import contextlib
import socket
import time
from typing import Any

_SAMPLE_SECONDS = 0.2


def add_usage(members: list[dict[str, Any]]) -> None:
    """Fill in the CPU use, in percent of a core, and the resident bytes of those on this host."""
    import psutil

    watched = []
    for member in [it for it in members if it["host"] == socket.gethostname()]:
        with contextlib.suppress(psutil.Error):
            watched.append((member, process := psutil.Process(member["pid"])))
            process.cpu_percent()
    time.sleep(_SAMPLE_SECONDS)
    for member, process in watched:
        with contextlib.suppress(psutil.Error):
            member.update(cpu_percent=process.cpu_percent(), memory_bytes=process.memory_info().rss)
