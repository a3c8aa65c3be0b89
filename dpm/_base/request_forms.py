"""What may be asked on a control connection. The server refuses all else."""

import os
import re
import socket
from typing import Any

from dpm import _core
from dpm._base import forms, host_lists

RELEASE_HOSTS = 3  # beside the core's refits
REFITS = {"fit": _core.FIT_HOSTS, "drain": _core.DRAIN_HOSTS, "release": RELEASE_HOSTS}

_COUNT = range(2**31)
_PROCESS = {"launch": _COUNT, "host": str, "pid": _COUNT}
_DEFAULTS: dict[str, Any] = {"with_usage": False, "refit": _core.KEEP_HOSTS, "hosts": {}}
_FORMS: dict[str, dict[str, Any]] = {
    "status": {"with_usage": bool},
    "resize": {"size": _COUNT, "refit": range(4), "hosts": {host_lists.NAME: range(1, 10**6)}},
    "join": _PROCESS | {"role": re.compile("stdout|stderr|signals|messages")},  # a cluster
    "relay": {"launch": _COUNT, "host": str, "path": str, "key": str},  # of a cluster
    "work": {"worker": _COUNT},  # of an executor, for its tasks
    "stop": {},
    "link": _PROCESS | {"is_launched": bool},  # a process of a launch
    "hold": {"launch": _COUNT},  # the shell that keeps its output open under `dpm run --recover`
}
_ASK = {"ask": re.compile("|".join(_FORMS))}


def for_link(launch: int, is_launched: bool = False, pid: int | None = None) -> dict[str, Any]:
    who = {"host": socket.gethostname(), "pid": pid or os.getpid(), "is_launched": is_launched}
    return {"ask": "link", "launch": launch} | who


def find_problem(request: dict[str, Any]) -> str | None:
    return forms.find_problem(request, _ASK, "request") or forms.find_problem(
        _DEFAULTS | request, _FORMS[request["ask"]], "request"
    )


def read_resize(request: dict[str, Any]) -> tuple[int, int, host_lists.Hosts]:
    """Return the size, the refit and the hosts of a request that has its form."""
    if request.get("ask") != "resize":
        raise ValueError("a job can be asked only for its status, a resize or a stop")
    size, refit, hosts = ((_DEFAULTS | request)[key] for key in ("size", "refit", "hosts"))
    if bool(hosts) != (refit != _core.KEEP_HOSTS):
        raise ValueError("a resize has hosts if, and only if, it drains, releases or fits to them")
    if not (size or hosts):
        raise ValueError("a resize needs a size or hosts")
    return size, refit, host_lists.parse(f"{name}:{slots}" for name, slots in hosts.items())
