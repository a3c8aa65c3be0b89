"""The subcommands that ask a running job something: ps, status, resize and stop.

Unless they are given hosts, they load neither MPI nor anything else that is slow to import.
"""

from __future__ import annotations

import json
import select
import sys
import time
from collections.abc import Callable
from typing import Any

from dpm._base import dialing, private_folder, size_limit
from dpm._base.errors import Error
from dpm._data.history import Change
from dpm._supervisor import ended, formatting, registry

INTERRUPTED = 130
SIZE = r"[+-]?0*[1-9]\d*"  # or a change of it
_PATIENCE_SECONDS = 3.0  # before a resize says what it waits for
_WATCH_SECONDS = 1.0
_MOST_THREADS = 64
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def _ask(name: str, request: dialing.Request, waiting: str | None = None) -> Any:
    with dialing.connect(registry.find(name).address, request) as sock:
        if waiting and not select.select([sock], [], [], _PATIENCE_SECONDS)[0]:
            print(waiting, file=sys.stderr, flush=True)
        try:
            while "waiting" in (reply := json.loads(dialing.receive(sock))):
                if reply["waiting"]:
                    print(f"{name}: {reply['waiting']}", file=sys.stderr, flush=True)
        except (EOFError, ConnectionResetError):
            raise Error(f"{name} ended before it answered") from None
    if "error" in reply:
        raise Error(reply["error"])
    return reply["answer"]


def _map_at_once(
    ask: Callable[[registry.Record], Any], records: list[registry.Record]
) -> list[Any]:
    """A job that is silent must not hold up the others."""
    if len(records) < 2:
        return list(map(ask, records))
    import threading

    answers: list[Any] = [None] * len(records)

    def keep_asking(first: int) -> None:
        for place in range(first, len(records), _MOST_THREADS):
            answers[place] = ask(records[place])

    firsts = range(min(len(records), _MOST_THREADS))
    threads = [threading.Thread(target=keep_asking, args=[it], daemon=True) for it in firsts]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return answers


def ps(as_json: bool = False) -> int:
    def describe_job(record: registry.Record) -> Any:
        try:
            return _ask(record.name, {"ask": "status"})
        except (Error, ValueError):  # the latter if it has just ended
            where = {"name": record.name, "host": record.address.host, "pid": record.pid}
            return where | {"state": "out of reach"}

    def as_row(status: Any) -> list[object]:
        where = [status["name"], status["host"], status["pid"]]
        if "size" not in status:
            return [*where, "?", "?", "?", status["state"]]
        parked, up = formatting.count_parked(status), formatting.duration(status["seconds"])
        return [*where, status["size"], parked, up, formatting.position(status)]

    jobs = _map_at_once(describe_job, registry.records())
    columns = "name", "host", "pid", "size", "parked", "up", "step"
    print(
        json.dumps(jobs, indent=2) if as_json else formatting.table(columns, [*map(as_row, jobs)])
    )
    return 0


def _find_status(name: str) -> Any:
    try:
        return _ask(name, {"ask": "status", "with_usage": True})
    except (Error, ValueError):
        if last := ended.read(private_folder.path(), name):
            return last
        raise


def status(name: str, as_json: bool = False, watch: bool = False) -> int:
    while True:
        facts = _find_status(name)
        if as_json:
            print(json.dumps(facts, indent=None if watch else 2), flush=True)
        else:
            start = _CLEAR_SCREEN * (watch and sys.stdout.isatty())
            print(start + formatting.as_text(facts), flush=True)
        if not watch or facts.get("state", "running") != "running":
            return 0
        time.sleep(_WATCH_SECONDS)


def _find_size(typed: str | None, status: Any) -> int:
    """Return 0 if none was typed."""
    if typed is None or typed.isdecimal():
        return int(typed or 0)
    if (size := int(status["size"]) + int(typed)) < 1:
        raise ValueError(f"{status['name']} has size {status['size']}, so {typed} would leave none")
    return size


def resize(
    name: str, typed_size: str | None, hosts: dict[str, int] | None = None, refit: str = ""
) -> int:
    """``refit`` says what to do with the hosts: fit, drain or release."""
    if not (typed_size or hosts):
        raise ValueError("resize needs a size, or --hosts, --hostfile, --drain or --release")
    hosts = hosts or {}
    status = _ask(name, {"ask": "status"})
    size = _find_size(typed_size, status)
    used = hosts if refit == "fit" else status["hosts"]
    cores_each = status["cores"] // max(len(status["hosts"]), 1)
    if not status["may_queue"]:  # Slurm has limits of its own
        processes = size * status.get("ranks", 1)
        size_limit.check_size(processes, used, len(status["members"]), cores_each)
    request = {"ask": "resize", "size": size}
    if hosts:
        from dpm._base.request_forms import REFITS

        request |= {"refit": REFITS[refit], "hosts": hosts}
    waiting = f"{name}: waiting for any new processes, and for the end of a step"
    if "queue" in status:
        waiting = f"{name}: waiting for any new workers, and for the tasks of those that leave"
    elif status["loop"] is None:
        waiting += ". It has not begun a loop over world.steps(), and can be resized only in one"
    try:
        reply = _ask(name, request, waiting)
    except KeyboardInterrupt:
        print(f"\n{name}: no longer waiting, but the request stands", file=sys.stderr)
        return INTERRUPTED
    if "sizes" in reply:  # an executor
        before, after = reply["sizes"]
        print(f"{name}: {before} -> {formatting.plural(after, 'worker')}")
        return 0
    if reply["refusal"]:
        raise Error(f"{name} was not handed over: {reply['refusal']}")
    change, supervisor = reply["change"], reply["supervisor"]
    had = f"has {formatting.plural(size, 'member')} already"
    moved = "now on" if "restart_files" in status else "handed over to"
    where = f", {moved} {', '.join(reply['hosts'])}" if reply["hosts"] and change else ""
    print(f"{name}: {formatting.describe_change(Change(*change)) if change else had}{where}")
    if refit == "release":
        from dpm._base import host_lists

        if not host_lists.not_among({supervisor: 1}, hosts):
            print(f"{name}: `dpm run` itself is on {supervisor}, so keep that host running")
    return 0


def stop(name: str) -> int:
    waiting = f"{name}: waiting for the end of a step, and for any checkpoint"
    _ask(name, {"ask": "stop"}, waiting)
    print(f"{name}: stopped")
    return 0
