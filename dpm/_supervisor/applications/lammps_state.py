"""What a LAMMPS input holds outside its restart file, and so would lose or redo at a restart."""

import re

from dpm._supervisor.applications.lammps_input import Command, evaluate

_CHANGES_STATE = re.compile(
    r"(reset_timestep|create_atoms|delete_atoms|displace_atoms|replicate|read_data|read_dump"
    r"|create_box|create_bonds|minimize|rerun)( .*)?"
    r"|velocity \S+ (create|scale|ramp|set .* sum yes)\b.*|change_box .* (scale|delta) .*"
    r"|group \S+ (region|variable) .*|set region .*"
)
# Within the braces of a value that LAMMPS works out as it reads the command.
_OF_THE_ATOMS = r"[cf]_\w+|step|time|temp|press|pe|ke|etotal|enthalpy|[xvf]cm|bound|gyration"
_OF_THE_BOX = r"l[xyz]|[xyz](lo|hi)|vol|density|xy|xz|yz"
_CHANGES_THE_BOX = re.compile(r"deform|np[th]|^press/")


def find_repeated_changes(commands: list[Command]) -> list[str]:
    """``commands`` are those between the reading of the restart file and the writing."""
    return [
        f"{it} would change the system at each restart. Move it to the commands that run only "
        "while there is no restart file"
        for it in commands
        if _CHANGES_STATE.fullmatch(" ".join(it.words))
    ]


def find_measurements(commands: list[Command], fixes: list[Command]) -> list[str]:
    """``commands`` are those between the reading of the restart file and the run."""
    has_moving_box = any(_CHANGES_THE_BOX.search(it.words[3]) for it in fixes)
    names = f"{_OF_THE_ATOMS}|{_OF_THE_BOX}" if has_moving_box else _OF_THE_ATOMS
    measured = re.compile(rf"\{{[^{{}}]*\b({names})\b")
    return [
        f"{it} would measure {found[1]} anew at each restart. Write the number, or have the "
        "commands that run only while there is no restart file note it, and read that here:\n"
        f'    print "variable first equal $({found[1]})" file first.lmp\n'
        "    include first.lmp"
        for it in commands
        if it.words[0] not in ("print", "log", "dump", "shell")
        and (found := measured.search(" ".join(it.words).partition(" file ")[0]))
    ]


def find_broken_averages(fixes: list[Command], intervals: list[Command]) -> list[str]:
    """``intervals`` has the `fix halt` and any `restart`. No restart file holds an average."""
    faults = []
    for fix in fixes:
        if not fix.words[3].startswith("ave/") or len(fix.words) < 7:
            continue
        if re.search(r" ave (running|window)\b", " ".join(fix.words)):
            faults.append(
                f"{fix} would begin its average again at each restart. Leave out `ave running` "
                "or `ave window`, and average its rows afterwards"
            )
            continue
        repeats, period = evaluate(fix.words[5]), evaluate(fix.words[6])
        for command in intervals if period and repeats != 1 else ():
            every = evaluate(command.words[4 if command.words[0] == "fix" else 1])
            if every and period and every % period:
                faults.append(
                    f"{fix} would lose each average that a restart cuts through. Give {command} "
                    f"an interval that is a multiple of {period:.0f}, or shorten the average"
                )
    return faults


def find_wrong_start(run: Command, earlier: list[Command]) -> list[str]:
    """``earlier`` are the commands before that run in the first launch."""
    counted = None  # the last that has taken steps since the count was reset
    for command in earlier:
        match command.words:
            case ["reset_timestep", *_] | ["clear"]:
                counted = None
            case ["minimize", *_] | ["run", _, *_] if command.words[1] != "0":
                counted = command
    start = dict(zip(run.words, run.words[1:], strict=False)).get("start")
    begins_at_zero = "upto" not in run.words or (start is not None and evaluate(start) == 0)
    if not (counted and begins_at_zero):
        return []
    return [
        f"the last run does not begin at step 0, since {counted} comes first. End the commands "
        "that run only while there is no restart file with:\n    reset_timestep 0"
    ]
