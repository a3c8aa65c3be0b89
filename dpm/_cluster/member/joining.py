"""Opening a process's connections: to the cluster's caller, or to the relay that it names."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import subprocess
import time
from multiprocessing.connection import Connection
from typing import Any

from dpm._base import connections, entry_points
from dpm._cluster.messages import ROLES, START_RELAY, STAY

_RETRY_SECONDS = 0.1  # while a relay starts
_relays: list[subprocess.Popen[bytes]] = []  # which outlive this process


def _start_relay(caller: connections.Address, launch: int) -> None:
    command, quiet = entry_points.python_command("dpm._cluster.caller.relay"), subprocess.DEVNULL
    relay = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
    )
    _relays.append(relay)
    assert relay.stdin
    with relay.stdin:
        relay.stdin.write(json.dumps([caller, launch]).encode())


def join(caller: connections.Address, launch: int) -> list[Connection[Any, Any]]:
    """Return a connection for each of the ROLES."""
    who = {"ask": "join", "launch": launch, "host": socket.gethostname(), "pid": os.getpid()}
    while True:
        with contextlib.ExitStack() as undo:
            last = undo.enter_context(connections.connect(caller, who | {"role": ROLES[-1]}))
            if (answer := json.loads(last.recv_bytes())) == STAY:
                undo.pop_all()
                return [*(connections.connect(caller, who | {"role": r}) for r in ROLES[:-1]), last]
        if isinstance(answer, list):
            relay = connections.Address(*answer)
            return [connections.connect(relay, who | {"role": role}) for role in ROLES]
        if answer == START_RELAY:
            _start_relay(caller, launch)
        if any(relay.poll() is not None for relay in _relays):
            raise OSError(f"the relay on {who['host']} ended with status {_relays[0].returncode}")
        time.sleep(_RETRY_SECONDS)
