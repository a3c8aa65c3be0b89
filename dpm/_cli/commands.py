"""The subcommands of ``dpm``, and their arguments."""

import argparse
import json
import os
import shlex
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from dpm import _core
from dpm._base import checks, connections, entry_points, host_lists, run_options, size_limit
from dpm._base.errors import PACKAGE_FOLDER, Error
from dpm._base.request_forms import RELEASE_HOSTS
from dpm._control import formatting, registry
from dpm._data.history import Change, describe
from dpm._handover import post
from dpm._handover.messages import LOST, Answer, Waiting
from dpm._launch import launcher, schedulers
from dpm._launch.host_source import HostSource
from dpm._launch.sizing import Target
from dpm._launch.supervisor import Plan, supervise
from dpm._policies import flags

_PACKAGE = Path(PACKAGE_FOLDER)
_PATIENCE_SECONDS = 3.0  # before a resize says what it waits for
_INTERRUPTED = 130


def _at_least(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            kind = "a positive whole number" if least else "a whole number, 0 or more"
            raise argparse.ArgumentTypeError(f"must be {kind}, not {text!r}")
        return int(text)

    return parse


def _ask_once(record: registry.Record, request: connections.Request, waiting: str | None) -> Any:
    with connections.connect(record.address, request) as connection:
        if waiting and not connection.poll(_PATIENCE_SECONDS):
            print(waiting, file=sys.stderr, flush=True)
        try:
            return json.loads(connection.recv_bytes())
        except (EOFError, OSError):
            raise Error(f"{record.name} ended before it answered") from None


def _ask(name: str, request: connections.Request, waiting: str | None = None) -> Any:
    """Ask the job of that name, or its successor if it is handed over meanwhile."""
    record = registry.find(name)
    try:
        reply = _ask_once(record, request, waiting)
    except Error:
        if not [it for it in registry.records() if it.name == name and it != record]:
            raise
        reply = {"moved": True}
    if "error" in reply:
        raise Error(reply["error"])
    return _ask(name, request, waiting) if "moved" in reply else reply["answer"]


def _hosts_of(options: argparse.Namespace) -> host_lists.Hosts:
    if options.hostfile is not None:
        return host_lists.read_file(options.hostfile)
    return host_lists.parse(() if options.hosts is None else options.hosts)


def _open_source(options: argparse.Namespace) -> HostSource | None:
    if options.sbatch_args is not None and not options.slurm:
        raise ValueError("--sbatch-args needs --slurm")
    if options.slurm:
        from dpm._launch.slurm.nodes import SlurmNodes

        return SlurmNodes(checks.words(options.sbatch_args, "--sbatch-args"))
    if options.discover is not None:
        from dpm._launch.discovery import Discovery

        return Discovery(options.discover)
    return None


def _run(options: argparse.Namespace) -> int:
    argv = options.script[options.script[:1] == ["--"] :]
    if not argv:
        raise ValueError("run needs a script: dpm run -n 2 script.py")
    if not os.path.exists(argv[0]):
        raise ValueError(f"there is no script {argv[0]!r}")
    hosts = _hosts_of(options)
    if options.name is not None:
        registry.require_free(registry.check_name(options.name))
    if options.listen:
        os.environ["DPM_LISTEN"] = options.listen
    script_name = registry.name_from(Path(argv[0]).stem)
    for_script = run_options.RunOptions(options.name, script_name, options.reserve)
    for_script = for_script._replace(policy=flags.read(options))
    route = launcher.Route(options.launcher, checks.words(options.launcher_args, "--launcher-args"))
    source = _open_source(options)
    hosts = source.hosts() if source else hosts or schedulers.allocated()
    target = Target(options.n or sum(hosts.values()) or 1, hosts)
    try:
        if not options.slurm:  # which has limits of its own
            size_limit.check_size(target.size + (options.reserve or 0), hosts)
        if options.recover:
            connections.require_reach(host_lists.far(hosts) or ["other nodes"] * options.slurm)
    except BaseException:
        if source:
            source.close()
        raise
    relaunches = options.relaunches if options.recover else None
    return supervise(Plan(argv, target, for_script, route, source, relaunches))


def _demo(options: argparse.Namespace) -> int:
    schedulers.forget_allocation()
    return supervise(Plan(entry_points.python_command("dpm._cli.demo"), Target(2, {})))


def _doctor(options: argparse.Namespace) -> int:
    from dpm._cli.doctor import examine

    schedulers.forget_allocation()
    return examine()


def _ps(options: argparse.Namespace) -> int:
    def describe_job(record: registry.Record) -> list[object]:
        where = [record.name, record.address.host, record.pid]
        try:
            status = _ask(record.name, {"ask": "status"})
        except Error:
            return [*where, "?", "?", "?", "out of reach"]
        parked, up = formatting.count_parked(status), formatting.duration(status["seconds"])
        return [*where, status["size"], parked, up, formatting.position(status)]

    with ThreadPoolExecutor(16) as threads:
        rows = list(threads.map(describe_job, registry.records()))
    print(formatting.table(("name", "host", "pid", "size", "parked", "up", "step"), rows))
    return 0


def _status(options: argparse.Namespace) -> int:
    status = _ask(options.name, {"ask": "status", "with_usage": True})
    print(json.dumps(status, indent=2) if options.json else formatting.as_text(status))
    return 0


def _await_handover(name: str, where: Any, inbox: str) -> Answer:
    through = post.reach(where)
    try:
        while isinstance(news := post.wait_for(through, inbox, Answer(LOST)), Waiting):
            print(f"{name}: {news.text}", file=sys.stderr, flush=True)
    except Error:
        raise Error(f"{name} ended before it answered") from None
    if news.refusal:
        raise Error(f"{name} was not handed over: {news.refusal}")
    answer: Answer = news
    return answer


def _resize(options: argparse.Namespace) -> int:
    leaving = options.drain if options.release is None else options.release
    hosts = _hosts_of(options) if leaving is None else host_lists.parse(leaving)
    if not (options.size or hosts):
        raise ValueError("resize needs a size, or --hosts, --hostfile, --drain or --release")
    refit = _core.DRAIN_HOSTS if options.drain else _core.FIT_HOSTS if hosts else _core.KEEP_HOSTS
    refit = RELEASE_HOSTS if options.release else refit
    name, status = options.name, _ask(options.name, {"ask": "status"})
    used = hosts if refit == _core.FIT_HOSTS else status["hosts"]
    cores_each = status["cores"] // max(len(status["hosts"]), 1)
    if not status["may_queue"]:  # Slurm has limits of its own
        processes = options.size * status.get("ranks", 1)
        size_limit.check_size(processes, used, len(status["members"]), cores_each)
    request = {"ask": "resize", "size": options.size, "refit": refit, "hosts": hosts}
    waiting = f"{name}: waiting for any new processes, and for the end of a step"
    if "queue" in status:
        waiting = f"{name}: waiting for any new workers, and for the tasks of those that leave"
    elif status["loop"] is None:
        waiting += ". It has not begun a loop over world.steps(), and can be resized only in one"
    try:
        reply = _ask(name, request, waiting)
        answer = _await_handover(name, *reply["answer_at"]) if "answer_at" in reply else None
    except KeyboardInterrupt:
        print(f"\n{name}: no longer waiting, but the request stands", file=sys.stderr)
        return _INTERRUPTED
    if "sizes" in reply:  # an executor
        before, after = reply["sizes"]
        print(f"{name}: {before} -> {formatting.plural(after, 'worker')}")
        return 0
    change = answer.change if answer else reply["change"]
    had = f"has {formatting.plural(options.size, 'member')} already"
    where = f", handed over to {', '.join(answer.hosts)}" if answer and change else ""
    print(f"{name}: {describe(Change(*change)) if change else had}{where}")
    if answer and options.release and not host_lists.not_among({answer.supervisor: 1}, hosts):
        print(f"{name}: `dpm run` itself is on {answer.supervisor}, so keep that host running")
    return 0


def _stop(options: argparse.Namespace) -> int:
    waiting = f"{options.name}: waiting for the end of a step, and for any checkpoint"
    _ask(options.name, {"ask": "stop"}, waiting)
    print(f"{options.name}: stopped")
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
    either = add_hosts(run, "the hosts to start on (default: the allocation's, or this one)")
    either.add_argument("--slurm", action="store_true", help="get nodes, and give them back")
    either.add_argument("--discover", metavar="COMMAND", help="follow the hostfile that it prints")
    run.add_argument("--sbatch-args", metavar="FLAGS", help="for the jobs that hold those nodes")
    run.add_argument(
        "--launcher", choices=("mpiexec", "srun"), default="mpiexec", help="(default: mpiexec)"
    )
    run.add_argument("--launcher-args", metavar="FLAGS", help="more flags for the launcher")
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
    either.add_argument("--release", metavar="A,B", help="the same, with nothing left there")
    command("stop", _stop, "save a job if it has checkpoint=, and end it").add_argument("name")
    command("demo", _demo, "resize a small heat solver while it runs")
    command("doctor", _doctor, "try what dpm needs of this MPI, and say what to mend")
    config = command("config", _config, "print the flags that mpicc needs for dpm.h")
    config.add_argument("--cflags", action="store_true", help="the flags for compiling")
    config.add_argument("--libs", action="store_true", help="the flags for linking")
    config.add_argument("--prefix", action="store_true", help="the folder with include and lib")
    return parser


def _parse(words: list[str]) -> argparse.Namespace:
    """argparse would take the value in ``--sbatch-args "--exclusive"`` for a flag of dpm's.

    A space in front prevents that. The script's own arguments are then taken as they were typed.
    """
    lists = ("--sbatch-args", "--launcher-args")
    pairs = zip(["", *words], words, strict=False)
    options = _parser().parse_args([" " * (before in lists) + word for before, word in pairs])
    if options.act is _run:
        options.script = words[len(words) - len(options.script) :]
    return options


def main() -> None:
    options = _parse(sys.argv[1:])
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
