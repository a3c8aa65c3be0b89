"""The dpm command, from its start to its exit, against mpiexec and a bare Python."""

import functools
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from dpm import _core
from harness import mpiexec, report, take_turns

DPM = str(Path(sys.executable).with_name("dpm"))
SCRIPTS = {
    "an empty file": "",
    "a script that only starts MPI": "import dpm\nfrom mpi4py import MPI",
    "an empty `dpm.run`": "import dpm\ndpm.run(lambda world: None)",
}
JOB = """
import time, dpm

def idle(world):
    world.array("u", 4096)
    for _ in world.steps():
        time.sleep(0.001)
        world.comm.Barrier()

dpm.run(idle, size=1)
"""


def command(*words: str | Path, **environment: str) -> Callable[[], object]:
    return functools.partial(
        subprocess.run, words, env=os.environ | environment, stdout=subprocess.DEVNULL, check=True
    )


def measure_launches(folder: Path) -> None:
    """mpiexec gets the flags and the settings that dpm gives it."""
    flags = [*itertools.chain(*_core.placement_options(False).items())]
    settings = _core.launcher_settings(True) | {"OMP_NUM_THREADS": "1"}
    for name, text in SCRIPTS.items():
        (script := folder / "script.py").write_text(text)
        plain = command(*mpiexec(2), *flags, sys.executable, script, **settings)
        ours, theirs = take_turns([command(DPM, "run", "-n", "2", script), plain], 1, 7)
        report(f"`dpm run -n 2` of {name}", ours, "mpiexec", theirs, 1.5)


def has_begun() -> bool:
    jobs = json.loads(subprocess.check_output([DPM, "ps", "--json"]))
    return bool(jobs and jobs[0].get("step"))


def measure_questions() -> None:
    python = command(sys.executable, "-c", "pass")
    calls = [command(DPM, "ps"), command(DPM, "status", "job"), python]
    ps, status, bare = take_turns(calls, 1, 15)
    report("`dpm ps`", ps, "a bare Python", bare, 3)
    report("`dpm status`", status, "a bare Python", bare, 3)
    calls = [command(DPM, "resize", "job", "2"), command(DPM, "resize", "job", "1"), python]
    grow, _, bare = take_turns(calls, 1, 15)
    report("`dpm resize` into a parked process", grow, "a bare Python", bare, 3)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["DPM_DIR"] = folder
        measure_launches(Path(folder))
        (script := Path(folder, "job.py")).write_text(JOB)
        with subprocess.Popen([DPM, "run", "-n", "2", script], stderr=subprocess.DEVNULL) as job:
            try:
                while job.poll() is None and not has_begun():
                    time.sleep(0.2)
                measure_questions()
            finally:
                job.terminate()


if __name__ == "__main__":
    main()
