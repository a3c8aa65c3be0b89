"""chaos.py KILLS SEED: kill random processes at random moments, in jobs that resize and save.

Any process under `dpm run --recover` may be the victim: a member, the owner, a parked or starting
process, or the launcher. Each job must give the exact answer, and leave no process or file.
"""

import collections
import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import medley
import mixture
import psutil
from dpm import _core
from support import DPM, all_gone, processes_with, without_banner

STEPS, STALL_SECONDS = 3000, 60
LEAST_IN_PLACE = 0.95  # of the deaths of members other than the owner
SCRIPT = """
import ast, json, os, pathlib, sys, time, dpm, medley, mixture

def publish(world, members):
    if world.rank == 0:
        pathlib.Path("draft").write_text(json.dumps([it.pid for it in members]))
        os.replace("draft", "members")

def each_step(world, step):
    publish(world, world.members)
    time.sleep(0.004)

def fn(world):
    result = (medley.medley_of if is_nested else mixture.mixture)(world, steps, each_step)
    publish(world, [])  # a process that is killed as the script ends is no member
    return result

is_nested, steps, options = ast.literal_eval(sys.argv[1])
if result := dpm.run(fn, **options):
    print(result)
"""


class Job:
    def __init__(self, rng, folder, steps):
        self.folder, self.mark, is_nested = folder, str(uuid.uuid4()), rng.random() < 0.5
        steps //= medley.INNER if is_nested else 1
        self.answer = (medley if is_nested else mixture).answer(steps)
        resizes = steps * (medley.INNER if is_nested else 1) // 150
        options = {
            "size": rng.randint(2, 4),
            "schedule": {step: rng.randint(2, 5) for step in rng.sample(range(1, steps), resizes)},
            "leavers": rng.choice(["auto", "park"]),
            "reserve": rng.choice([0, 0, 1]),
            "checkpoint": "saved",
            "checkpoint_every": rng.randint(5, 20),
        }
        self.words, self.last_victim = repr((is_nested, steps, options)), None
        (folder / "script.py").write_text(SCRIPT)
        (folder / "tmp").mkdir()
        settings = {
            "PYTHONPATH": str(Path(__file__).parent),
            "DPM_DIR": str(folder / "names"),
            "TMPDIR": str(folder / "tmp"),
            "DPM_TEST_MARK": self.mark,
        }
        self.shared_before = set(Path("/dev/shm").iterdir())
        with (folder / "out").open("w") as out, (folder / "err").open("w") as err:
            self.process = subprocess.Popen(
                [*DPM, "run", "--recover", "--relaunches", "6", "-n", "4", "script.py", self.words],
                cwd=folder,
                env=os.environ | settings,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
            )

    def report(self, problem):
        said = (self.folder / "err").read_text()
        return f"{problem}, with {self.words}, after the death of {self.last_victim}:\n{said}"

    def members(self):
        with contextlib.suppress(FileNotFoundError):
            return json.loads((self.folder / "members").read_text())
        return []

    def await_steps(self, victims):
        """Return False if the job ends first."""
        deadline, sign, seen = time.monotonic() + STALL_SECONDS, self.folder / "members", 0
        while seen < 3:
            if self.process.poll() is not None:
                return False
            assert time.monotonic() < deadline, self.report("a hang")
            if (pids := self.members()) and not set(pids) & set(victims):
                seen += 1
                sign.unlink()
            time.sleep(0.005)
        return True

    def kill_one(self, rng):
        """Return the victim's pid and what it was, or None between two launches."""
        with contextlib.suppress(psutil.Error, IndexError):
            reaper = rng.choice(psutil.Process(self.process.pid).children())
            launcher = sorted(reaper.children(), key=psutil.Process.create_time)[0]  # then orphans
            # The warm process is an orphan too, and forked newcomers descend from it.
            warm = set(processes_with("cmdline", "dpm._newcomers.warm"))
            warm |= set(processes_with("cmdline", "dpm-stub\0--keep"))
            forks = [it for it in reaper.children(recursive=True) if it.pid in warm]
            victim = rng.choice([launcher, *launcher.children(recursive=True), *forks])
            pids = self.members()
            role = "the launcher" if victim == launcher else "another process"
            if victim.pid in pids:
                role = "the owner" if victim.pid == pids[0] else "a member"
            self.last_victim = f"{role}, {' '.join(victim.cmdline())!r:.200}"
            victim.kill()
            return victim.pid, role
        return None

    def check_end(self):
        assert self.process.returncode == 0, self.report(f"status {self.process.returncode}")
        printed = set(without_banner((self.folder / "out").read_text()).splitlines())
        assert printed == {self.answer}, self.report(f"the wrong answer {printed}")
        assert all_gone(processes_with("environ", self.mark), 0), self.report("processes are left")
        left = [*self.folder.glob("tmp/dpm*"), *self.folder.glob("names/*")]
        # A process that loses its launcher within MPI_Init leaves empty folders that jobs share.
        left += (path for path in self.folder.glob("tmp/**/*") if not path.is_dir())
        left += set(Path("/dev/shm").iterdir()) - self.shared_before
        left += self.folder.glob("saved/*.partial")
        left = [path for path in left if path.suffix != ".ended"]
        assert not left, self.report(f"{left} are left")


def judge(said, pid):
    """Say how the job got over a death, from what it has printed since."""
    for line in said.splitlines():
        if "launching again" in line:
            return "relaunched", line
        if f"(pid {pid} " in line and "recovered in place" in line:
            return "repaired in place", ""
    return "needed no repair", ""


def run_job(rng, folder, steps):
    """Return each victim's role, how the job got over its death, and why it was relaunched."""
    job, outcomes, victims = Job(rng, folder, steps), [], []
    try:
        is_running = job.await_steps([])
        while is_running:
            start, victims = len((folder / "err").read_text()), []
            for longest_wait in [1.0, 0.4][: 1 + (rng.random() < 0.1)]:  # some come in a recovery
                time.sleep(rng.uniform(0.02, longest_wait))
                victims += filter(None, [job.kill_one(rng)])
            time.sleep(0.15)  # a parked process's death shows only at a vote
            is_running = job.await_steps([pid for pid, _ in victims])
            time.sleep(0.02)
            said = (folder / "err").read_text()[start:]
            takes_the_launch = any(role in ("the owner", "the launcher") for _, role in victims)
            for pid, role in victims:
                how, why = judge(said, pid)
                if role == "a member" and why and takes_the_launch and f"(pid {pid} " not in why:
                    how = "died with the owner or the launcher"  # and is not named as a cause
                outcomes.append((role, how, why))
        job.check_end()
    finally:
        job.process.send_signal(signal.SIGHUP)
        job.process.wait()
    return outcomes


def main(kills, seed):
    rng, counts, jobs = random.Random(seed), collections.Counter(), 0
    while counts.total() < kills:
        with tempfile.TemporaryDirectory() as folder:
            outcomes = run_job(random.Random(rng.random()), Path(folder), STEPS)
        jobs += 1
        counts.update((role, how) for role, how, _ in outcomes)
        print(f"{counts.total()} kills in {jobs} jobs, all with the exact answer", flush=True)
        for role, how, why in outcomes:
            if (role, how) == ("a member", "relaunched"):
                print(f"  after a member's death: {why}", flush=True)
    for (role, how), count in sorted(counts.items()):
        print(f"{count:5} {role}: {how}")
    repaired, relaunched = counts["a member", "repaired in place"], counts["a member", "relaunched"]
    if _core.has_fault_tolerance():
        print(f"{repaired / (repaired + relaunched):.1%} of members' deaths were repaired in place")
        assert repaired >= LEAST_IN_PLACE * (repaired + relaunched)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
