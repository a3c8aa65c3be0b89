"""``--app gromacs``: what follows from the arguments of mdrun."""

import os
import re
import signal

from dpm._supervisor.applications.application import Application, ProgressSource

_LOGGED_STEP = re.compile(r"^ +Step +Time\n +(\d+) |^ +nsteps += (\d+)$", re.MULTILINE)
_REFUSED = {
    "-nsteps": "counts from each restart, so the run would go on too long. Set nsteps in the .mdp "
    "file, or by: gmx_mpi convert-tpr -s old.tpr -nsteps N -o new.tpr",
    "-multidir": "makes several simulations, which dpm cannot follow. Run each as a job of its own",
    "-rerun": "writes no checkpoint, so the run could not be resized",
    "-cpnum": "gives each checkpoint another name. Leave it out",
    "-noappend": "gives the output other names at each restart. Leave it out",
}


def _read_options(words: list[str]) -> dict[str, str]:
    """Return each with its first value. GROMACS takes one dash or two."""
    options, name = {}, None
    for word in words:
        if re.match(r"--?[A-Za-z]", word):
            options[name := "-" + word.lstrip("-")] = ""
        elif name and not options[name]:
            options[name] = word
    for name, value in list(options.items()):
        if value in ("no", "false"):
            options[f"-no{name[1:]}"] = options.pop(name)
    return options


def complete(given: Application) -> Application:
    command = given.command
    if "mdrun" not in command[1:]:
        raise ValueError("--app gromacs is for mdrun, as in: -- gmx_mpi mdrun -deffnm md")
    at = command.index("mdrun", 1)
    if (program := os.path.basename(command[at - 1])) in ("gmx", "gmx_d"):
        raise ValueError(
            f"{program} is built without MPI, so each rank would run alone: use gmx_mpi"
        )
    options = _read_options([*command[at + 1 :], *given.resume_args])
    for name in _REFUSED.keys() & options.keys():
        raise ValueError(f"GROMACS's {name} {_REFUSED[name]}")
    if options.get("-cpt", "").startswith("-"):
        raise ValueError("GROMACS writes no checkpoint with a negative -cpt. Leave it out")

    def find_file(option: str, default: str, *suffixes: str) -> str:
        name = options.get(option) or options.get("-deffnm") or default
        return name if name.endswith(suffixes) else name + suffixes[0]

    checkpoint = find_file("-cpo", "state", ".cpt")
    start = find_file("-cpi", "state", ".cpt") if "-cpi" in options else checkpoint
    if os.path.abspath(start) != os.path.abspath(checkpoint):
        raise ValueError(
            f"GROMACS would save to {checkpoint}, but begin at {start} after each resize. Give "
            "-cpi and -cpo the same file"
        )
    if options.get("-ntomp", "").isdecimal() and int(options["-ntomp"]):
        os.environ.setdefault("OMP_NUM_THREADS", options["-ntomp"])  # GROMACS wants them equal
    last_frame = find_file("-c", "confout", ".gro", ".g96", ".pdb", ".brk", ".ent", ".esp")
    resume_args = [] if "-cpi" in options else ["-cpi", checkpoint]
    return given._replace(
        restart_files=[checkpoint],
        stop_signal=signal.SIGTERM,
        done_file=None if "-noconfout" in options else last_frame,
        resume_args=[*given.resume_args, *resume_args],
        progress=ProgressSource(find_file("-g", "md", ".log"), _LOGGED_STEP),
        guards_output=True,
    )
