"""The flags of ``dpm run`` for a program that knows nothing of dpm."""

import argparse
import importlib
import os
import re
import shutil
import signal
from typing import Any

from dpm._base import checks
from dpm._policies.flags import read_duration
from dpm._supervisor import linkage, user_commands
from dpm._supervisor.applications.application import Application, ProgressSource

_PRESETS = "gromacs", "lammps"  # modules of _supervisor/applications
_UNFIT_SIGNALS = signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD
# By their places among the options.
_OWN = "stop_signal", "stop_file", "done_file", "resume_args", "before_launch", "progress"
_SAVES_ITSELF = "the program saves and resumes by itself"
_REFUSED = {
    "checkpoint": _SAVES_ITSELF,
    "checkpoint_every": _SAVES_ITSELF,
    "resume": _SAVES_ITSELF,
    "reserve": "each resize launches all of its processes again",
    "schedule": "dpm cannot stop it at a given step. Use `dpm resize`",
}


def _read_signal(text: str) -> int:
    name = text.strip().upper().removeprefix("SIG")
    try:
        number = signal.Signals(int(name)) if name.isdecimal() else signal.Signals[f"SIG{name}"]
    except (KeyError, ValueError):
        number = None
    if number is None or number in _UNFIT_SIGNALS:
        raise argparse.ArgumentTypeError(
            f"must be a signal that a program can catch, such as TERM or USR1, not {text!r}"
        )
    return number


def _read_path(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("must not be empty")
    return os.path.expanduser(text)


def _read_progress(text: str) -> ProgressSource:
    path, _, expression = text.partition(":")
    try:
        pattern = re.compile(expression, re.MULTILINE)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"cannot read {expression!r}: {error}") from None
    if not (path and 1 <= pattern.groups <= 2):
        raise argparse.ArgumentTypeError(
            "must be a file and a regular expression with the step in brackets, and perhaps then "
            rf"the last step, as in 'run.log:step (\d+) of (\d+)', not {text!r}"
        )
    return ProgressSource(os.path.expanduser(path), pattern)


def add_to(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("for a program that has restart files, and does not call dpm")
    add = group.add_argument
    add("--app", choices=_PRESETS, type=str.lower, help="find the flags below from its input")
    add(
        "--restart-file",
        action="append",
        type=_read_path,
        metavar="GLOB",
        help="what it saves; may be repeated",
    )
    add("--stop-signal", type=_read_signal, metavar="NAME", help="at which it saves and ends")
    add("--stop-file", type=_read_path, metavar="PATH", help="at which it saves and ends")
    add("--done-file", type=_read_path, metavar="PATH", help="exists once it has finished")
    add("--resume-args", metavar="WORDS", help="more arguments, once there is a restart file")
    add("--before-launch", metavar="COMMAND", help="to run first, with DPM_SIZE and DPM_LAUNCH")
    add("--progress", type=_read_progress, metavar="FILE:REGEX", help="where to read its step")
    add("--save-limit", type=read_duration, metavar="1h", help="for a save to come (default: 1h)")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def is_selected(options: argparse.Namespace) -> bool:
    if options.app or options.restart_file:
        return True
    for name in (*_OWN, "save_limit"):
        if getattr(options, name) is not None:
            raise ValueError(f"{_flag(name)} needs --restart-file or --app")
    return False


def _check_files(application: Application) -> None:
    """dpm removes the stop file, so that must not be anything of value."""
    stop_file, done_file = application.stop_file, application.done_file
    if stop_file:
        progress = [application.progress.path] if application.progress else []
        others = [*application.restart_files, *filter(None, [done_file]), *progress]
        if os.path.abspath(stop_file) in map(os.path.abspath, others):
            raise ValueError(f"{stop_file} cannot be the stop file too, since dpm removes that")
        if os.path.lexists(stop_file) and (os.path.isdir(stop_file) or os.path.getsize(stop_file)):
            raise ValueError(f"the stop file {stop_file} exists and is not empty. Remove it first")
        if not os.path.isdir(folder := os.path.dirname(stop_file) or "."):
            raise ValueError(f"there is no folder {folder} for the stop file")
    for pattern in application.restart_files:
        if os.path.commonpath([os.getcwd(), whole := os.path.abspath(pattern)]) == whole:
            raise ValueError(f"--restart-file must name the save alone, but {pattern} holds all")


def read(options: argparse.Namespace, command: list[str]) -> Application:
    for name, reason in _REFUSED.items():
        if getattr(options, name) is not None:
            raise ValueError(f"{_flag(name)} is not for a program with restart files: {reason}")
    if options.is_module:
        raise ValueError("-m is not for a program with restart files. Write -- python -m MODULE")
    user_commands.require_program(command[0])
    for program in filter(None, map(shutil.which, command)):  # the first may be a wrapper
        linkage.require_same_mpi(program)
    given: dict[str, Any] = {name: getattr(options, name) for name in _OWN} | {
        "restart_files": options.restart_file,
        "resume_args": checks.words(options.resume_args, "--resume-args"),
        "before_launch": user_commands.split(options.before_launch or "", "--before-launch"),
        "save_seconds": options.save_limit,
    }
    given = {name: value for name, value in given.items() if value}
    application = Application(command, **given)
    if options.app:
        given.pop("resume_args", None)  # to which a preset may add
        preset = importlib.import_module(f"dpm._supervisor.applications.{options.app}")
        application = preset.complete(application)._replace(**given)
    if application.before_launch:
        user_commands.require_program(application.before_launch[0])
    if (options.efficiency or options.deadline) and not application.progress:
        raise ValueError("a policy must time the program's steps, so it needs --progress")
    source = application.progress
    if options.deadline and source and source.steps is None and source.pattern.groups < 2:
        raise ValueError("--deadline needs the last step, as a second group of --progress")
    _check_files(application)
    return application
