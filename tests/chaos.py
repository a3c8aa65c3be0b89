"""chaos.py RUNS SEED: kill a random process at a random moment, in jobs that are also resizing.

Any process under `dpm run --recover` may be the victim: a member, the owner, a parked or starting
process, or the launcher. Each run must give the exact answer and leave nothing running.
"""

import collections
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import psutil
from dpm._recovery import output_holder
from mixture import answer
from support import DPM, all_gone, processes_with, without_banner

STEPS, DEADLINE_SECONDS = 400, 90
SCRIPT = """
import ast, sys, time, dpm
from mixture import mixture

options = ast.literal_eval(sys.argv[1])
if result := dpm.run(mixture, {steps}, lambda world, step: time.sleep(0.005), **options):
    print(result)
"""


def kill_one(job, rng):
    """Return whether a process was still there to be killed."""
    while job.poll() is None:
        try:
            children = psutil.Process(job.pid).children()
            for launcher in (
                child for child in children if output_holder.NAME not in child.cmdline()
            ):
                rng.choice([launcher, *launcher.children(recursive=True)]).kill()
                return True
        except psutil.NoSuchProcess:
            continue
    return False


def run_once(rng, folder, latest=4.5):
    """Return how the job got over the death, or None if it had finished by then."""
    steps = rng.sample(range(10, STEPS), 4)
    options = {
        "size": rng.randint(2, 4),
        "schedule": {step: rng.randint(2, 5) for step in steps},
        "leavers": rng.choice(["auto", "park"]),
        "reserve": rng.choice([0, 0, 1]),
    }
    if rng.random() < 0.7:
        options |= {"checkpoint": "saved", "checkpoint_every": rng.randint(20, 80)}
    delay, mark = rng.uniform(0.1, latest), str(uuid.uuid4())
    Path(folder, "script.py").write_text(SCRIPT.format(steps=STEPS))
    settings = {"PYTHONPATH": str(Path(__file__).parent), "DPM_DIR": folder, "DPM_TEST_MARK": mark}
    job = subprocess.Popen(
        [*DPM, "run", "--recover", "-n", "4", "script.py", repr(options)],
        cwd=folder,
        env=os.environ | settings | {"DPM_GRACE": "4", "DPM_SPAWN_TIMEOUT": "10"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    time.sleep(delay)
    has_killed = kill_one(job, rng)
    try:
        out, err = job.communicate(timeout=DEADLINE_SECONDS)
    except subprocess.TimeoutExpired:
        job.send_signal(signal.SIGHUP)
        raise AssertionError(f"a hang, with {options}:\n{job.communicate()[1]}") from None
    report = f"{options}, killed after {delay:.2f} s, status {job.returncode}:\n{err}"
    assert job.returncode == 0, report
    assert set(without_banner(out).splitlines()) == {answer(STEPS)}, (
        f"a wrong answer, with {report}\n{out}"
    )
    assert all_gone(processes_with("environ", mark), within=0), f"processes are left: {report}"
    if relaunches := [line for line in err.splitlines() if "launching again" in line]:
        return "relaunched", relaunches[0]
    how = "recovered in place" if "recovered in place" in err else "needed no recovery"
    return (how, "") if has_killed else None


def main(runs, seed):
    rng, outcomes = random.Random(seed), collections.Counter()
    while outcomes.total() < runs:
        started = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            if outcome := run_once(random.Random(rng.random()), folder):
                outcomes[outcome[0]] += 1
                seconds = time.monotonic() - started
                print(f"{outcomes.total():3} {seconds:4.1f} s", *outcome, flush=True)
    print(f"{runs} exact answers:", ", ".join(f"{n} {how}" for how, n in outcomes.most_common()))


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
