"""Keeps the end of a process that has not finalised MPI from breaking its launcher.

The launcher hears of that end twice: the process's connection to its PMIx server closes, and the
process is reaped. If it acts on the second first, it closes a socket that it still watches, and
never hears the next process that gets the same descriptor (openpmix/openpmix#4279). But it acts
only once the process's output has ended too. So a shell holds that open for long enough.
"""

import contextlib
import functools
import os
import socket
import subprocess

# Its input ends with the process. $1 matches the server's end of the connection while that is
# established (01) or waits to be closed (08). The server of a finalised process may never close.
_HOLDER = """
exec 3<&0
{
    read _ <&3
    looks=250
    while [ $((looks -= 1)) -gt 0 ] && grep -qs "$1" /proc/net/tcp /proc/net/tcp6; do
        sleep 0.02
    done
} &
"""
HOLDER_NAME = "dpm-output-holder"


def find_connection() -> tuple[int, int, int] | None:
    """Return the descriptor of this process's connection, its port, and the server's port."""
    uris = {uri for name, uri in os.environ.items() if name.startswith("PMIX_SERVER_URI")}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            link = socket.socket(fileno=descriptor)
            try:
                own, server = link.getsockname(), link.getpeername()
            finally:
                link.detach()
            if isinstance(server, tuple) and any(uri.endswith(f":{server[1]}") for uri in uris):
                return descriptor, own[1], server[1]
    return None


@functools.cache
def hold_output() -> None:
    """Once MPI is initialised."""
    if not (connection := find_connection()):
        return
    _, own, server = connection
    pattern = f":{server:04X} [0-9A-F]*:{own:04X} 0[18] "
    sign_of_life, _ = os.pipe()  # the other end stays open
    with contextlib.suppress(OSError):  # the supervisor would relaunch
        subprocess.run(
            ["/bin/sh", "-c", _HOLDER, HOLDER_NAME, pattern],
            stdin=sign_of_life,
            env={"PATH": os.defpath},
            start_new_session=True,
        )
    os.close(sign_of_life)
