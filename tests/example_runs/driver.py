"""Runs an example's script as it is written, but with other options for its dpm.run.

    driver.py PLAN SCRIPT [ARGUMENT...]

PLAN is a dict. "options" replace those of dpm.run. "line" starts a statement of the innermost loop,
and "signal" is a launch rank, a count and a signal: that process sends itself the signal when it
comes to the line for that time. The process of launch rank 0 leaves its findings in report.pickle.
"""

import ast
import os
import pickle
import runpy
import sys
from pathlib import Path

import dpm
from mpi4py import MPI

STOPPED_STATUS = 75


def before_each(line, script, act):
    """Have `act()` called whenever this thread is about to run that line of the script."""
    lines = enumerate(Path(script).read_text().splitlines(), 1)
    (number,) = (number for number, text in lines if text.strip().startswith(line))

    def trace(frame, event, _):
        if event == "line" and frame.f_lineno == number:
            act()
        return trace if frame.f_code.co_filename == script else None

    sys.settrace(trace)


def main():
    plan, sys.argv = ast.literal_eval(sys.argv[1]), sys.argv[2:]
    launch_rank, run, sizes = MPI.COMM_WORLD.rank, dpm.run, []
    victim, count, signal = plan.get("signal", (None, None, None))
    mark = Path("signalled")  # so that a relaunch is spared

    def note_step():
        sizes.append(dpm.current_world().size)
        if (launch_rank, len(sizes)) == (victim, count) and not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal)

    dpm.run = lambda *args, **options: run(*args, **options | plan.get("options", {}))
    if "line" in plan:
        before_each(plan["line"], sys.argv[0], note_step)
    try:
        result = runpy.run_path(sys.argv[0], run_name="__main__").get("result")
    except SystemExit as stop:
        if stop.code != STOPPED_STATUS:
            raise
        result = "stopped"
    if launch_rank == 0:
        Path("report.pickle").write_bytes(pickle.dumps((result, sizes)))


if __name__ == "__main__":
    main()
