"""The subcommands of ``dpm``, and their arguments."""

import argparse
import contextlib
import json
import os
import shlex
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from dpm import _core
from dpm._base import connections, entry_points, host_lists, run_options, size_limit
from dpm._base.errors import PACKAGE_FOLDER, Error
from dpm._checkpoint.saver import STOPPED_STATUS
from dpm._control import formatting, next_launch, registry
from dpm._data.history import Change, describe
from dpm._launch import schedulers
from dpm._launch.launches import Launches
from dpm._launch.supervisor import supervise
from dpm._policies import flags

_PACKAGE = Path(PACKAGE_FOLDER)
_PATIENCE_SECONDS = 3.0  # before a resize says what it waits for
_LOOK_SECONDS = 0.2
_INTERRUPTED = 130


def _at_least(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            kind = "a positive whole number" if least else "a whole number, 0 or more"
            raise argparse.ArgumentTypeError(f"must be {kind}, not {text!r}")
        return int(text)

    return parse


def _ask(record: registry.Record, request: connections.Request, waiting: str | None = None) -> Any:
    with connections.connect(record.address, request) as connection:
        if waiting and not connection.poll(_PATIENCE_SECONDS):
            print(waiting, file=sys.stderr, flush=True)
        try:
            reply = json.loads(connection.recv_bytes())
        except (EOFError, OSError):
            raise Error(f"{record.name} ended before it answered") from None
    if "error" in reply:
        raise Error(reply["error"])
    return reply["answer"]


def _status_of(record: registry.Record, with_usage: bool = False) -> Any:
    return _ask(record, {"ask": "status", "with_usage": with_usage})


def _hosts_of(options: argparse.Namespace) -> host_lists.Hosts:
    if options.hostfile is not None:
        return host_lists.read_file(options.hostfile)
    return host_lists.parse(() if options.hosts is None else options.hosts)


def _run(options: argparse.Namespace) -> int:
    argv = options.script[options.script[:1] == ["--"] :]
    if not argv:
        raise ValueError("run needs a script: dpm run -n 2 script.py")
    if not os.path.exists(argv[0]):
        raise ValueError(f"there is no script {argv[0]!r}")
    hosts = _hosts_of(options) or schedulers.allocated()
    count = options.n or sum(hosts.values()) or 1
    size_limit.check_size(count + (options.reserve or 0), hosts)
    if options.name is not None:
        registry.require_free(registry.check_name(options.name))
    if options.listen:
        os.environ["DPM_LISTEN"] = options.listen
    script_name = registry.name_from(Path(argv[0]).stem)
    for_script = run_options.RunOptions(options.name, script_name, options.reserve)
    for_script = for_script._replace(policy=flags.read(options))
    if options.recover:
        connections.require_reach(host_lists.far(hosts))
    with contextlib.closing(Launches(count, hosts, for_script)) as launches:
        while True:
            if options.recover:
                status = supervise(launches, argv, options.relaunches)
            else:
                status = launches.launch([sys.executable, *argv]).status
            if status != STOPPED_STATUS or not launches.prepare_relaunch():
                return status


def _demo(options: argparse.Namespace) -> int:
    schedulers.forget_allocation()
    with contextlib.closing(Launches(2, {}, run_options.RunOptions())) as launches:
        return launches.launch(entry_points.python_command("dpm._cli.demo")).status


def _doctor(options: argparse.Namespace) -> int:
    from dpm._cli.doctor import examine

    schedulers.forget_allocation()
    return examine()


def _ps(options: argparse.Namespace) -> int:
    def describe_job(record: registry.Record) -> list[object]:
        where = [record.name, record.address.host, record.pid]
        try:
            status = _status_of(record)
        except Error:
            return [*where, "?", "?", "?", "out of reach"]
        parked, up = formatting.count_parked(status), formatting.duration(status["seconds"])
        return [*where, status["size"], parked, up, formatting.position(status)]

    with ThreadPoolExecutor(16) as threads:
        rows = list(threads.map(describe_job, registry.records()))
    print(formatting.table(("name", "host", "pid", "size", "parked", "up", "step"), rows))
    return 0


def _status(options: argparse.Namespace) -> int:
    status = _status_of(registry.find(options.name), with_usage=True)
    print(json.dumps(status, indent=2) if options.json else formatting.as_text(status))
    return 0


def _await_relaunch(record: registry.Record, plan_file: Path, hosts: host_lists.Hosts) -> int:
    print(f"{record.name}: saving, to be launched again on other hosts", file=sys.stderr)
    seen_at = time.monotonic()
    while not next_launch.is_abandoned(plan_file):
        if time.monotonic() > seen_at + registry.SILENCE_SECONDS:
            raise Error(
                f"{record.name} has stopped, and has not come back in "
                f"{registry.SILENCE_SECONDS:g} s; see what its dpm run has printed"
            )
        time.sleep(_LOOK_SECONDS)
        try:
            successor = registry.find(record.name)
            seen_at = time.monotonic()
            status = _status_of(successor) if successor != record else None
        except (Error, ValueError):
            continue
        if status and status["loop"] is not None:
            where = f"{formatting.plural(status['size'], 'member')} on {', '.join(status['hosts'])}"
            if host_lists.not_among(hosts, status["hosts"]):
                raise Error(f"{record.name} could not use those hosts, and goes on with {where}")
            print(f"{record.name}: launched again from its checkpoint, with {where}")
            return 0
    raise Error(f"{record.name} ended before it was launched again")


def _resize(options: argparse.Namespace) -> int:
    hosts = _hosts_of(options) if options.drain is None else host_lists.parse(options.drain)
    if not (options.size or hosts):
        raise ValueError("resize needs a size, or --hosts, --hostfile or --drain")
    refit = _core.DRAIN_HOSTS if options.drain else _core.FIT_HOSTS if hosts else _core.KEEP_HOSTS
    record = registry.find(options.name)
    status = _status_of(record)
    used = hosts if refit == _core.FIT_HOSTS else status["hosts"]
    cores_each = status["cores"] // max(len(status["hosts"]), 1)
    size_limit.check_size(options.size, used, len(status["members"]), cores_each)
    request = {"ask": "resize", "size": options.size, "refit": refit, "hosts": hosts}
    waiting = f"{record.name}: waiting for any new processes, and for the end of a step"
    if status["loop"] is None:
        waiting += ". It has not begun a loop over world.steps(), and can be resized only in one"
    try:
        reply = _ask(record, request, waiting)
        if "relaunching" in reply:
            return _await_relaunch(record, Path(reply["relaunching"]), hosts)
    except KeyboardInterrupt:
        print(f"\n{record.name}: no longer waiting, but the request stands", file=sys.stderr)
        return _INTERRUPTED
    had = f"has {formatting.plural(options.size, 'member')} already"
    print(f"{record.name}: {describe(Change(*reply['change'])) if reply['change'] else had}")
    return 0


def _config(options: argparse.Namespace) -> int:
    if options.prefix:
        print(_PACKAGE)
        return 0
    both = not (options.cflags or options.libs)
    words = [f"-I{_PACKAGE / 'include'}"] * (options.cflags or both)
    words += [f"-L{_PACKAGE / 'lib'}", "-ldpm", "-lm", "-ldl", "-pthread"] * (options.libs or both)
    print(shlex.join(words))
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="dpm", description="Dynamic process management for MPI.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, act: Callable[..., int], purpose: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        added.set_defaults(act=act)
        return added

    def add_hosts(added: argparse.ArgumentParser, purpose: str) -> Any:
        either = added.add_mutually_exclusive_group()
        either.add_argument("--hosts", metavar="A:4,B:4", help=f"{purpose}, each with its slots")
        either.add_argument("--hostfile", metavar="FILE", help="the same, one to a line")
        return either

    run = command("run", _run, "launch a script as a job that can be resized")
    run.add_argument(
        "-n", type=_at_least(1), help="processes to launch (default: one for each slot)"
    )
    add_hosts(run, "the hosts that the job may use (default: the allocation's, or this one)")
    run.add_argument("--reserve", type=_at_least(0), metavar="K", help="spares to keep warm")
    run.add_argument("--name", help="the job's name (default: from the script)")
    run.add_argument("--listen", metavar="HOST[:PORT]", help="take requests by TCP too")
    run.add_argument("--recover", action="store_true", help="go on when a process dies")
    run.add_argument(
        "--relaunches",
        type=_at_least(0),
        default=3,
        metavar="K",
        help="at most, with --recover (default 3)",
    )
    flags.add_to(run)
    run.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")
    command("ps", _ps, "list your running jobs")
    status = command("status", _status, "show a job's members, progress and resizes")
    status.add_argument("name")
    status.add_argument("--json", action="store_true", help="print it as JSON")
    resize = command("resize", _resize, "resize a running job, and wait until it has")
    resize.add_argument("name")
    resize.add_argument("size", type=_at_least(1), nargs="?", default=0)
    either = add_hosts(resize, "the hosts to be on from now on")
    either.add_argument("--drain", metavar="A,B", help="the hosts to leave")
    command("demo", _demo, "resize a small heat solver while it runs")
    command("doctor", _doctor, "try what dpm needs of this MPI, and say what to mend")
    config = command("config", _config, "print the flags that mpicc needs for dpm.h")
    config.add_argument("--cflags", action="store_true", help="the flags for compiling")
    config.add_argument("--libs", action="store_true", help="the flags for linking")
    config.add_argument("--prefix", action="store_true", help="the folder with include and lib")
    return parser


def main() -> None:
    options = _parser().parse_args()
    try:
        status = options.act(options)
        sys.stdout.flush()
    except (Error, ValueError) as error:
        sys.exit(f"dpm: {error}")
    except KeyboardInterrupt:
        status = _INTERRUPTED
    except BrokenPipeError:  # as into `head`
        os._exit(141)
    sys.exit(status)
