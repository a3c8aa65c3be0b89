"""Runs an example's script as it is written, but with other options for its dpm.run.

    driver.py PLAN SCRIPT [ARGUMENT...]

PLAN is a dict. "options" replace those of dpm.run. "line" starts a statement of the innermost loop,
and launch rank 1 is killed when it has come to that line "dies_at" times. Launch rank 0 leaves in
report.pickle the script's variable `result`, and the world's size at each of its steps.
"""

import ast
import os
import pickle
import runpy
import signal
import sys
from pathlib import Path

import dpm
from mpi4py import MPI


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
    mark = Path("died")  # so that a relaunch is spared

    def note_step():
        sizes.append(dpm.current_world().size)
        if launch_rank == 1 and len(sizes) == plan.get("dies_at") and not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)

    dpm.run = lambda *args, **options: run(*args, **options | plan.get("options", {}))
    if "line" in plan:
        before_each(plan["line"], sys.argv[0], note_step)
    result = runpy.run_path(sys.argv[0], run_name="__main__").get("result")
    if launch_rank == 0:
        Path("report.pickle").write_bytes(pickle.dumps((result, sizes)))


if __name__ == "__main__":
    main()
