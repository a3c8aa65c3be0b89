"""``--app lammps``: finds the files in the input, and refuses one that a restart would spoil."""

from __future__ import annotations

import glob
import itertools
import os
import re
from collections.abc import Callable
from fnmatch import fnmatch

from dpm._base.stderr import say
from dpm._supervisor.applications import lammps_state
from dpm._supervisor.applications.application import Application, ProgressSource
from dpm._supervisor.applications.lammps_input import (
    IS_FILE,
    Command,
    evaluate,
    list_commands,
    list_printed,
)

_HALT = """\
    variable stop equal is_file(STOP)
    fix halting all halt 100 v_stop != 0 error continue"""
_READ = """\
    if "$(is_file({0}))" then "read_restart {0}" else "include setup.lmp"
where setup.lmp has the commands that make the system and its first velocities"""
# The first value and the last of a thermostat or a barostat.
_SPAN = re.compile(
    r" (?=(?:langevin\S*|temp/(?:berendsen|csvr|csld)\S*|temp/rescale\S* \S+"
    r"|temp|iso|aniso|tri|[xyz]|xy|xz|yz) ([-+.\d{]\S*) (\S+))"
)
_HAS_SPANS = re.compile(r"nvt|np[th]|langevin|^temp/|^press/|^rigid|^bocs")
_FOLLOWS_THE_RUN = re.compile(r"\b(ramp|vdisplace|swiggle|cwiggle)\(|^fix \S+ \S+ deform")
_NUMBER = r"[-+]?(?:[\d.]+(?:[eE][-+]?\d+)?|nan|inf)"


def _read_arguments(words: list[str]) -> tuple[str, str, dict[str, str]]:
    """Return the input, the log and the variables."""
    path, log, variables = None, "log.lammps", dict[str, str]()
    for flag, first, second in zip(words, [*words[1:], ""], [*words[2:], "", ""], strict=False):
        if flag in ("-in", "-i"):
            path = first
        elif flag in ("-log", "-l"):
            log = first
        elif flag in ("-var", "-v"):
            variables.setdefault(first, second)
        elif flag in ("-partition", "-p"):
            raise ValueError("LAMMPS's -partition fixes the size. Run each replica as its own job")
    if not path:
        raise ValueError("--app lammps needs the input as an argument, as in: -- lmp -in melt.lmp")
    return path, log, variables


def _named(commands: list[Command], name: str) -> list[Command]:
    return [it for it in commands if it.words[0] == name and it.words[1:]]


def _find_runs(commands: list[Command]) -> list[int]:
    """``run 0`` takes no step."""
    return [
        index
        for index, (words, _) in enumerate(commands)
        if words[0] == "minimize" or (words[0] == "run" and words[1:2] not in ([], ["0"]))
    ]


def _in_force(commands: list[Command]) -> list[Command]:
    """Return the fixes and the variables that hold after those commands."""
    defined: dict[tuple[str, str], Command] = {}
    for command in commands:
        match command.words:
            case ["fix", name, _, _, *_] | ["variable", name, _, _, *_]:
                defined[command.words[0], name] = command
            case ["unfix", name]:
                defined.pop(("fix", name), None)
    return list(defined.values())


def _find_stop_file(before: list[Command]) -> str | None:
    defined = _in_force(before)
    formulas = {f"v_{it.words[1]}": it.words[3] for it in _named(defined, "variable")}
    for fix in _named(defined, "fix"):
        if fix.words[3] != "halt" or len(fix.words) < 8:
            continue
        formula, test = formulas.get(fix.words[5], ""), " ".join(fix.words[6:8])
        halts = [evaluate(f"({IS_FILE.sub(exists, formula)}) {test}") for exists in "01"]
        if (found := IS_FILE.search(formula)) and halts[0] != 1 and halts[1] != 0:
            if "hard" in fix.words[8:]:
                raise ValueError(f"{fix} would end LAMMPS before it saves. Write: error continue")
            return found[1]
    return None


def _is_ramp(command: Command) -> bool:
    text = " ".join(command.words)
    has_spans = command.words[0] == "fix" and _HAS_SPANS.search(command.words[3])
    spans = _SPAN.findall(" " + " ".join(command.words[3:])) if has_spans else []
    differ = any(a != b and (evaluate(a) is None or evaluate(a) != evaluate(b)) for a, b in spans)
    return differ or bool(_FOLLOWS_THE_RUN.search(text))


def _check_run(run: Command, before: list[Command]) -> list[str]:
    """Return what must change."""
    last, ramps = run.words[1], list(filter(_is_ramp, _in_force(before)))
    has_span = {"start", "stop"} <= {*run.words}
    if any(re.search(r"\{.*\bstep\b", word) for word in run.words):
        return [f"{run} depends on the step at which a launch begins. Give its steps as numbers"]
    if "upto" in run.words and (has_span or not ramps):
        return []
    why = f"{run} would count from each restart"
    if "upto" in run.words:
        why = f"the ramp of {ramps[0]} would start again at each restart"
    return [
        f"{why}. Give the run its first step and its last, counted from the very start:\n"
        f"    run {last} upto start 0 stop {last}"
    ]


def _as_pattern(name: str) -> str:
    """LAMMPS puts the step in place of a star, and a rank in place of a percent sign."""
    return "*".join(map(glob.escape, re.split("[*%]", name)))


def _check_restarts(before: list[Command], after: list[Command]) -> list[str]:
    writes, reads = _named(after, "write_restart"), _named(before, "read_restart")
    names = [it.words[1] for it in writes] or ["run.restart"]
    faults = []
    if not writes:
        faults.append(f"nothing saves after the run. Add there:\n    write_restart {names[0]}")
    if not (reads and os.path.normpath(reads[-1].words[1]) in map(os.path.normpath, names)):
        lead = f"a relaunch would not read {names[0]}. Begin with:\n"
        return [*faults, lead + _READ.format(names[0])]
    saved_at = max(
        (after.index(it) for it in writes if it.words[1] == reads[-1].words[1]), default=0
    )
    since_read, fixes = before[before.index(reads[-1]) :], _named(_in_force(before), "fix")
    halts = [
        it
        for it in fixes
        if it.words[3] == "halt" and _find_stop_file([*_named(before, "variable"), it])
    ]
    return [
        *faults,
        *lammps_state.find_repeated_changes([*since_read, *after[:saved_at]]),
        *lammps_state.find_measurements(since_read, fixes),
        *lammps_state.find_broken_averages(fixes, halts + _named(before, "restart")[-1:]),
    ]


def _find_progress(before: list[Command], run: Command, log: str) -> ProgressSource | None:
    columns, is_flushed, is_periodic, is_table = ["step"], False, False, True
    for command in before:
        match command.words:
            case ["log", name, *_]:
                log = name
            case ["thermo", every]:
                is_periodic = every != "0"
            case ["thermo_style", style, *keywords]:  # which undoes thermo_modify
                columns, is_flushed = keywords or ["step"], False
                is_table = style in ("one", "custom")
            case ["thermo_modify", *settings]:
                pairs = set(itertools.pairwise(settings))
                is_flushed |= ("flush", "yes") in pairs
                is_table &= not pairs & {("line", "multi"), ("line", "yaml")}
    if log == "none" or not (is_flushed and is_periodic and is_table and "step" in columns):
        return None
    row = rf"^ *(?:{_NUMBER} +){{{columns.index('step')}}}(\d+)(?: +{_NUMBER})* *$"
    last = evaluate(run.words[1])
    return ProgressSource(log, re.compile(row, re.MULTILINE), None if last is None else int(last))


def _list_launches(given: Application) -> tuple[list[Command], list[Command]]:
    """Return the commands of the first launch, and of a later one."""
    path, _, variables = _read_arguments(given.command)
    later_variables = _read_arguments([*given.command, *given.resume_args])[2]
    writes = _named(list_commands(path, variables, lambda name: None), "write_restart")

    def tell_files(has_saved: bool) -> Callable[[str], bool]:
        patterns = [_as_pattern(os.path.normpath(it.words[1])) for it in writes]
        return lambda name: (
            has_saved
            if any(fnmatch(os.path.normpath(name), it) for it in patterns)
            else os.path.exists(name)
        )

    first = list_commands(path, variables, tell_files(False))
    return first, list_commands(path, later_variables, tell_files(True), list_printed(first))


def complete(given: Application) -> Application:
    path, log, _ = _read_arguments(given.command)
    first, later = _list_launches(given)
    runs = [index for index in _find_runs(later) if later[index].words[0] == "run"]
    if not runs:
        raise ValueError(f"{path} has no `run` that a relaunch would reach")
    before, run, after = later[: runs[-1]], later[runs[-1]], later[runs[-1] + 1 :]
    stop_file, faults = _find_stop_file(before), _check_restarts(before, after)
    if not stop_file:
        faults.append(f"no `fix halt` lets dpm stop the run. Add before it:\n{_HALT}")
    faults += _check_run(run, before)
    if len(runs) > 1:
        faults.append(
            f"{later[runs[0]]} would be repeated at each restart. Only the last run can be "
            "resized: move the others to the commands that run only while there is no restart file"
        )
    last = max((it for it in _find_runs(first) if first[it].words[0] == "run"), default=0)
    faults += lammps_state.find_wrong_start(run, first[:last]) if len(runs) == 1 else []
    halted = [first[it] for it in _find_runs(first) if it < last and _find_stop_file(first[:it])]
    if halted and len(runs) == 1:
        faults.append(f"a stop would cut {halted[0]} short. Move `fix halt` below it")
    if faults:
        raise ValueError("\n- ".join([f"{path} cannot be resized as it is:", *faults]))
    name = _named(before, "read_restart")[-1].words[1]
    if "{" in name + str(stop_file):
        raise ValueError(f"dpm cannot work out the names {name} and {stop_file}. Write them out")
    if not (progress := given.progress or _find_progress(before, run, log)):
        say("to see LAMMPS's steps, dpm needs a log, `thermo N` and then `thermo_modify flush yes`")
    return given._replace(restart_files=[_as_pattern(name)], stop_file=stop_file, progress=progress)
