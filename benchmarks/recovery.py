"""What `dpm run --recover` costs, and how soon the job computes again after a death."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import dpm
import numpy as np
from harness import report

REPEATS, SECONDS = 5, 20


def die_once(world: dpm.World, victim: int) -> float:
    """Return the time from the kill until every member has begun a step again."""
    world.array("u", (256, 256), halo=1)
    mark = Path("killed")
    had_died = world.comm.bcast(mark.exists())
    for step in world.steps(100):
        world.comm.Barrier()
        if had_died:
            break
        if step == 50 and world.id == victim:
            mark.write_text(repr(time.monotonic()))
            os.kill(os.getpid(), signal.SIGKILL)
    return time.monotonic() - float(mark.read_text())


def relax(world: dpm.World, n: int) -> tuple[float, float]:
    """Return the time spent between steps, where snapshots are taken, and within them."""
    u = world.array("u", (n, n), halo=1, init=lambda start, stop: np.ones((stop - start, n)))
    between = within = ended = 0.0
    for step in world.steps():
        began = time.perf_counter()
        between += (began - ended) * (step > 0)
        u.update_halo()
        u.local = (u.padded[:-2] + u.padded[2:]) / 2
        is_over = world.comm.bcast(within > SECONDS)
        ended = time.perf_counter()
        within += ended - began
        if is_over:
            break
    return between, within


def launch(function: str, argument: int, ranks: int) -> object:
    command = [sys.executable, "-m", "dpm", "run", "--recover", "-n", str(ranks), __file__]
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            [*command, function, str(argument)],
            cwd=folder,
            env=os.environ | {"DPM_DIR": folder},
            capture_output=True,
            check=True,
        )
    return json.loads(done.stdout)


def main() -> None:
    if not dpm._core.has_fault_tolerance():
        return
    # The owner's death is one that only a relaunch can mend.
    pairs = [(launch("die_once", 1, 3), launch("die_once", 0, 3)) for _ in range(REPEATS)]
    in_place, relaunched = zip(*pairs, strict=True)
    report("recovery with a parked spare", in_place, "a relaunch", relaunched, 1 / 10)
    for n in (256, 1024, 4096):
        between, within = launch("relax", n, 2)
        name = f"between steps, with snapshots of {n * n * 8 / 2**20:g} MiB"
        report(name, [between], "the time within steps", [within], 0.05)


if __name__ == "__main__" and sys.argv[1:]:
    if (result := dpm.run(globals()[sys.argv[1]], int(sys.argv[2]), size=2)) is not None:
        print(json.dumps(result))
elif __name__ == "__main__":
    main()
