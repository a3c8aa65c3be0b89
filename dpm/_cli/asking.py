"""The subcommands that ask a running job something: ps, status, resize and stop."""

import argparse
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from dpm import _core
from dpm._base import connections, host_lists, private_folder, size_limit
from dpm._base.errors import Error
from dpm._base.request_forms import RELEASE_HOSTS
from dpm._data.history import Change
from dpm._supervisor import ended, formatting, registry

INTERRUPTED = 130
_PATIENCE_SECONDS = 3.0  # before a resize says what it waits for
_WATCH_SECONDS = 0.8
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def _ask(name: str, request: connections.Request, waiting: str | None = None) -> Any:
    with connections.connect(registry.find(name).address, request) as connection:
        if waiting and not connection.poll(_PATIENCE_SECONDS):
            print(waiting, file=sys.stderr, flush=True)
        try:
            while "waiting" in (reply := json.loads(connection.recv_bytes())):
                if reply["waiting"]:
                    print(f"{name}: {reply['waiting']}", file=sys.stderr, flush=True)
        except (EOFError, ConnectionResetError):
            raise Error(f"{name} ended before it answered") from None
    if "error" in reply:
        raise Error(reply["error"])
    return reply["answer"]


def hosts_of(options: argparse.Namespace) -> host_lists.Hosts:
    if options.hostfile is not None:
        return host_lists.read_file(options.hostfile)
    return host_lists.parse(() if options.hosts is None else options.hosts)


def ps(options: argparse.Namespace) -> int:
    def describe_job(record: registry.Record) -> Any:
        try:
            return _ask(record.name, {"ask": "status"})
        except Error:
            where = {"name": record.name, "host": record.address.host, "pid": record.pid}
            return where | {"state": "out of reach"}

    def as_row(status: Any) -> list[object]:
        where = [status["name"], status["host"], status["pid"]]
        if "size" not in status:
            return [*where, "?", "?", "?", status["state"]]
        parked, up = formatting.count_parked(status), formatting.duration(status["seconds"])
        return [*where, status["size"], parked, up, formatting.position(status)]

    with ThreadPoolExecutor(16) as threads:
        jobs = list(threads.map(describe_job, registry.records()))
    columns = "name", "host", "pid", "size", "parked", "up", "step"
    print(
        json.dumps(jobs, indent=2)
        if options.json
        else formatting.table(columns, [*map(as_row, jobs)])
    )
    return 0


def _find_status(name: str) -> Any:
    try:
        return _ask(name, {"ask": "status", "with_usage": True})
    except (Error, ValueError):
        if last := ended.read(private_folder.path(), name):
            return last
        raise


def status(options: argparse.Namespace) -> int:
    while True:
        facts = _find_status(options.name)
        if options.json:
            print(json.dumps(facts, indent=None if options.watch else 2), flush=True)
        else:
            start = _CLEAR_SCREEN * (options.watch and sys.stdout.isatty())
            print(start + formatting.as_text(facts), flush=True)
        if not options.watch or facts.get("state", "running") != "running":
            return 0
        time.sleep(_WATCH_SECONDS)


def _find_size(typed: str | None, status: Any) -> int:
    """Return 0 if none was typed."""
    if typed is None or typed.isdecimal():
        return int(typed or 0)
    if (size := int(status["size"]) + int(typed)) < 1:
        raise ValueError(f"{status['name']} has size {status['size']}, so {typed} would leave none")
    return size


def resize(options: argparse.Namespace) -> int:
    leaving = options.drain if options.release is None else options.release
    hosts = hosts_of(options) if leaving is None else host_lists.parse(leaving)
    if not (options.size or hosts):
        raise ValueError("resize needs a size, or --hosts, --hostfile, --drain or --release")
    refit = _core.DRAIN_HOSTS if options.drain else _core.FIT_HOSTS if hosts else _core.KEEP_HOSTS
    refit = RELEASE_HOSTS if options.release else refit
    name, status = options.name, _ask(options.name, {"ask": "status"})
    size = _find_size(options.size, status)
    used = hosts if refit == _core.FIT_HOSTS else status["hosts"]
    cores_each = status["cores"] // max(len(status["hosts"]), 1)
    if not status["may_queue"]:  # Slurm has limits of its own
        processes = size * status.get("ranks", 1)
        size_limit.check_size(processes, used, len(status["members"]), cores_each)
    request = {"ask": "resize", "size": size, "refit": refit, "hosts": hosts}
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
    if options.release and not host_lists.not_among({supervisor: 1}, hosts):
        print(f"{name}: `dpm run` itself is on {supervisor}, so keep that host running")
    return 0


def stop(options: argparse.Namespace) -> int:
    waiting = f"{options.name}: waiting for the end of a step, and for any checkpoint"
    _ask(options.name, {"ask": "stop"}, waiting)
    print(f"{options.name}: stopped")
    return 0
