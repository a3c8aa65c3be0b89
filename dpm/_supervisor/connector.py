"""Opens a link to ``dpm run`` for a process of a compiled program, which starts it as a child.

Its input is a socket to that process, on which it answers with JSON and the link's descriptor.
csrc/program/supervisor.c is the other side. It stays for the process's life only if the link
passes through it.
"""

import contextlib
import json
import os
import socket
import sys

from dpm._base import connections, sealing
from dpm._base.errors import Error
from dpm._base.run_options import RUN_OPTIONS
from dpm._link import link
from dpm._link.messages import Terms
from dpm._recovery import output_holder
from dpm._supervisor import exports, starter


def _find_starter() -> list[str]:
    """Return the words that give a newcomer on any host the launch's environment."""
    environment, names = exports.seal(os.environ | RUN_OPTIONS.as_environment(), True, ())
    # The launcher may pass on its own pieces too, which could be more.
    end = f"{sealing.PIECES}{sum(name.startswith(sealing.PIECES) for name in names)}="
    variables = [f"{name}={environment[name]}" for name in names]
    return ["/usr/bin/env", *variables, end, sys.executable, starter.__file__, "rank"]


def _hold_output(terms: Terms, program: socket.socket, pid: int, is_launched: bool) -> None:
    if is_launched and output_holder.is_first_on_host():
        output_holder.hold_for_launch(terms, pid)
    else:
        output_holder.hold_until_end_of(program.fileno(), pid)


def _answer(terms: Terms, program: socket.socket) -> None:
    pid, is_launched = int(sys.argv[1]), sys.argv[2] == "launched"
    may_spawn_elsewhere = is_launched and sys.argv[3] == "on-hosts"
    try:
        if RUN_OPTIONS.tolerates_faults:
            _hold_output(terms, program, pid, is_launched)
        answer = json.dumps({"starter": _find_starter() if may_spawn_elsewhere else []}).encode()
        with link.connect(terms, is_launched, pid) as sock:
            sock.setblocking(True)
            socket.send_fds(program, [answer[:1]], [sock.fileno()])
        program.sendall(answer[1:])
    except (Error, OSError) as error:
        program.sendall(json.dumps({"error": str(error)}).encode())
    program.shutdown(socket.SHUT_WR)


def main() -> None:
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))  # MPI's sockets must end with the program
    if os.fork():
        os._exit(0)
    terms = Terms(*RUN_OPTIONS.terms)
    with contextlib.suppress(ConnectionError), socket.socket(fileno=0) as program:
        _answer(terms, program)
        if terms.folder or connections.Address(*terms.address).tcp:
            program.recv(1)
