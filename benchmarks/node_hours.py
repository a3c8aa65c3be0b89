"""What getting nodes and giving them back saves, on the three nodes of tests/slurm.sh.

A few cores cannot show a speed-up, so the work is modelled by sleeping: each node has one member,
a step takes its work divided by the size, and a job on several nodes pays for their network too.
The times come from Slurm's records of the jobs, which are in whole seconds.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import dpm
from harness import report

SELF = Path(__file__).resolve()
HEAVY_SECONDS, NETWORK_SECONDS = 0.3, 0.03  # of a step
# On three nodes, the heavy steps and the light ones each take 40 s.
FALLING = {"heavy": 308, "light": 1000}
STEADY = {"heavy": 154, "light": 0}
BUSY_SECONDS = 20
# For sbatch, for dpm run, the steps, and for how long other jobs have two of the nodes.
CASES = {
    "efficient": (
        "--nodes=1",
        "--slurm --sbatch-args=--exclusive --efficiency 0.7 --sizes 1-3",
        FALLING,
        0,
    ),
    "largest": ("--nodes=3", "", FALLING, 0),
    "early": ("--nodes=1", "--slurm --sbatch-args=--exclusive -n 3", STEADY, BUSY_SECONDS),
    "waiting": ("--nodes=3", "", STEADY, BUSY_SECONDS),
}


def solve(world: dpm.World, heavy: int, light: int) -> None:
    world.array("u", 4096)
    for step in world.steps(heavy + light):
        work = HEAVY_SECONDS if step < heavy else HEAVY_SECONDS / 10
        time.sleep(work / world.size + NETWORK_SECONDS * (world.size > 1))


def slurm(*words: str) -> str:
    return subprocess.check_output(words, text=True, env=os.environ | {"SLURM_TIME_FORMAT": "%s"})


def submit(command: str, *flags: str) -> str:
    return slurm("sbatch", "--parsable", "--exclusive", *flags, f"--wrap={command}").strip()


def run_case(name: str) -> None:
    """Print the node-seconds, and the seconds from the submission to the end."""
    nodes, flags, steps, busy_seconds = CASES[name]
    if busy_seconds:
        submit(f"sleep {busy_seconds}", "--nodelist=host1,host2", "--job-name=other")
        while slurm("squeue", "--noheader", "--states=PENDING"):
            time.sleep(0.05)
    script = [str(SELF), "solve", json.dumps(steps)]
    command = shlex.join([sys.executable, "-m", "dpm", "run", *flags.split(), *script])
    job = submit(command, nodes, "--ntasks-per-node=1", "--output=out")
    while slurm("squeue", "--noheader"):
        time.sleep(0.5)
    print(Path("out").read_text(), end="", file=sys.stderr)
    listed = slurm("squeue", "--noheader", "--states=all", "--format=%i %j %T %V %S %e %D %N")
    rows = [row for row in map(str.split, listed.splitlines()) if row[1] != "other" and row[7:]]
    node_seconds = sum((int(end) - int(start)) * int(count) for *_, start, end, count, _ in rows)
    [(state, submitted, _, end)] = [row[2:6] for row in rows if row[0] == job]
    assert state == "COMPLETED", listed
    print(node_seconds, int(end) - int(submitted))


def measure(name: str) -> tuple[list[float], list[float]]:
    command = [SELF.parent.parent / "tests/slurm.sh", "--three", sys.executable, SELF, "case", name]
    # These keep other jobs on loopback. The nodes have a private network of their own.
    loopback = "OMPI_MCA_oob_tcp_if_include", "HYDRA_IFACE", "UCX_NET_DEVICES", "FI_TCP_IFACE"
    environment = {key: value for key, value in os.environ.items() if key not in loopback}
    with tempfile.TemporaryDirectory() as folder:
        environment["DPM_DIR"] = f"{folder}/names"
        said = subprocess.check_output(command, cwd=folder, env=environment, text=True)
    node_seconds, seconds = map(float, said.split())
    return [node_seconds], [seconds]


def compare() -> None:
    (cost, seconds), (full_cost, full_seconds) = measure("efficient"), measure("largest")
    name, baseline = "work falls to a tenth, `--efficiency 0.7`", "3 nodes throughout"
    report(f"{name}: node-seconds", cost, baseline, full_cost, 0.7, unit="")
    report(f"{name}: time", seconds, baseline, full_seconds, 1.25)
    name = f"3 nodes wanted, 2 busy for {BUSY_SECONDS} s: time to the end"
    report(name, measure("early")[1], "waiting for all 3", measure("waiting")[1], 1)


if __name__ == "__main__":
    if sys.argv[1:2] == ["solve"]:
        dpm.run(solve, *json.loads(sys.argv[2]).values())
    elif sys.argv[1:2] == ["case"]:
        run_case(sys.argv[2])
    elif os.geteuid() == 0 and os.path.exists("/usr/sbin/slurmctld"):
        compare()
    else:
        print("The measures under Slurm are left out: they need it, and root", file=sys.stderr)
