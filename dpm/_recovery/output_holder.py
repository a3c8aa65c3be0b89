"""Keeps the end of a process that has not finalised MPI from breaking later spawns.

Open MPI's daemon tells the survivors of a death at once, but forgets the process only when its
output has ended too. Forgetting can do harm in two ways, so a shell holds that output open:

- Before its PMIx server has seen the process's connection close. The server then never hears the
  next process that gets the same descriptor (openpmix/openpmix#4279).
- With the last launch process of a host. The daemon then forgets the launch, and a process that
  is spawned there can never connect to it.
"""

import contextlib
import os
import subprocess
from pathlib import Path

from dpm._base import connections, mpi_library
from dpm._base.procfs import parent_of
from dpm._link.messages import Terms

NAME = "dpm-holder"

# The server of a process that has finalised may never close its socket.
_SCRIPT = """
exec 3<&0
{
    read _ <&3
    looks=250
    while [ $((looks -= 1)) -gt 0 ] && [ "$(readlink "$1")" = "$2" ]; do sleep 0.02; done
} &
"""


def _open_files(pid: int) -> dict[str, Path]:
    found = {}
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            found[os.readlink(path)] = path
    return found


def _find_servers_socket(pid: int, is_spawned: bool) -> tuple[Path, str]:
    """Return the nearest ancestor's end of a TCP connection to that process, and its target."""
    tables = [table.read_text() for table in Path("/proc/net").glob("tcp*")]
    rows = [line.split() for table in tables for line in table.splitlines()[1:]]
    sockets = {(row[1], row[2]): f"socket:[{row[9]}]" for row in rows}
    own = _open_files(pid)
    far_ends = {sockets.get(ends[::-1]) for ends, name in sockets.items() if name in own}
    # A forked newcomer does not descend from its shell, but is in that one's group.
    pid = os.getpgid(pid) if is_spawned else parent_of(pid)
    while True:  # until the OSError for pid 0
        for name, path in _open_files(pid).items():
            if name in far_ends:
                return path, name
        pid = parent_of(pid)


def hold_until_end_of(descriptor: int, pid: int | None = None, is_spawned: bool = False) -> None:
    """Hold until the descriptor ends and the PMIx server has closed its socket. Needs MPI_Init."""
    if not mpi_library.uses_workaround("hold-output"):
        return
    with contextlib.suppress(OSError):  # at worst, the supervisor relaunches
        subprocess.run(
            ["/bin/sh", "-c", _SCRIPT, NAME, *_find_servers_socket(pid or os.getpid(), is_spawned)],
            stdin=descriptor,
            env={"PATH": os.defpath},
            start_new_session=True,
        )


def hold_for_life(is_spawned: bool = False) -> None:
    sign_of_life, _ = os.pipe()  # the other end closes with this process
    hold_until_end_of(sign_of_life, is_spawned=is_spawned)
    os.close(sign_of_life)


def is_first_on_host() -> bool:
    return os.environ.get("OMPI_COMM_WORLD_LOCAL_RANK") == "0"


def hold_for_launch(terms: Terms, pid: int | None = None) -> None:
    address, hello = connections.Address(*terms.address), {"ask": "hold", "launch": terms.number}
    with connections.connect(address, hello) as connection:
        hold_until_end_of(connection.fileno(), pid)
