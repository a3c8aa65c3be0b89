"""Large data on its way through a resume, a grow and a snapshot, each against its bare copy."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time

import dpm
import numpy as np
from harness import mpiexec, report

REPEATS = 7
SAVED_LENGTH, STATE_LENGTH = 1 << 26, 12_500_000


def keep_saved(world: dpm.World) -> float:
    world.array("u", SAVED_LENGTH, init=lambda start, stop: np.broadcast_to(1.0, stop - start))
    for _ in world.steps(2):
        pass
    return world.history[-1].pause if world.history else 0.0


def resume() -> None:
    """Saved by one member, and resumed by two. The files stay in the page cache."""
    from harness import seconds_each
    from mpi4py import MPI

    comm = MPI.COMM_WORLD
    folder = comm.bcast(tempfile.mkdtemp(dir="/var/tmp") if comm.rank == 0 else None)
    options = {"checkpoint": folder, "checkpoint_every": 1, "result": "all"}
    dpm.run(keep_saved, size=1, **options)
    if comm.rank == 0:
        np.save(f"{folder}/plain.npy", np.ones(SAVED_LENGTH))

    def load_mapped() -> None:
        whole = np.load(f"{folder}/plain.npy", mmap_mode="r")
        np.array(np.array_split(whole, comm.size)[comm.rank])

    turns = [
        (dpm.run(keep_saved, **options), seconds_each(comm, load_mapped, 1))
        for _ in range(REPEATS + 1)
    ]
    ours, theirs = zip(*turns[1:], strict=True)
    report("resuming 512 MiB at another size", ours, "a mapped `np.load`", theirs, 3)
    if comm.rank == 0:
        shutil.rmtree(folder)


def keep_state(world: dpm.World) -> float:
    world.state(weights=world.cached("first", lambda: np.ones(STATE_LENGTH * (world.id == 0))))
    for _ in world.steps(4):
        pass
    return world.history[-1].pause


def grow() -> None:
    from harness import seconds_each
    from mpi4py import MPI

    comm = MPI.COMM_WORLD
    weights = np.ones(STATE_LENGTH)

    def broadcast() -> None:
        comm.Bcast(np.empty(STATE_LENGTH) if comm.rank else weights)

    turns = [
        (
            dpm.run(keep_state, size=1, schedule={3: 2}, result="all"),
            seconds_each(comm, broadcast, 1),
        )
        for _ in range(REPEATS + 1)
    ]
    ours, theirs = zip(*turns[1:], strict=True)
    report("a grow with 100 MB in `state`", ours, "`Bcast`", theirs, 3)


def take_snapshots(world: dpm.World, holder: str) -> list[float]:
    """Return each time between two steps in which a snapshot was taken, but for the first."""
    array = world.array("u", STATE_LENGTH * world.size if holder == "array" else world.size)
    state = world.state(weights=np.ones(STATE_LENGTH if holder == "state" else 1))
    world.once("table", lambda: np.ones(STATE_LENGTH if holder == "once" else 1))
    gaps, began, ended = [], [], 0.0
    world.scratch("gaps", "began", "ended")
    world.before_save(lambda: began.append(ended))
    for step in world.steps():
        if began and step > 100:  # after which nothing but a snapshot runs the hook
            gaps.append(time.perf_counter() - began[0])
        began.clear()
        array.local[0] += 1
        state.weights[0] += 1
        time.sleep(1e-3)
        if world.comm.bcast(len(gaps) == 3):
            return gaps
        ended = time.perf_counter()
    raise AssertionError


def snapshots() -> None:
    def launch(holder: str) -> list[float]:
        command = [sys.executable, "-m", "dpm", "run", "--recover", "-n", "2", __file__, holder]
        with tempfile.TemporaryDirectory() as folder:
            return json.loads(
                subprocess.check_output(command, env=os.environ | {"DPM_DIR": folder})
            )

    baseline = "100 MB of an array on each member", launch("array")
    report("a snapshot of 100 MB in `state`", launch("state"), *baseline, 1)
    report("a later snapshot of 100 MB from `once`", launch("once"), *baseline, 0.05)


if __name__ == "__main__":
    if not sys.argv[1:]:
        subprocess.run([*mpiexec(2), sys.executable, __file__, "launched"], check=True)
        if dpm._core.has_fault_tolerance():
            snapshots()
    elif sys.argv[1] == "launched":
        resume()
        grow()
    elif gaps := dpm.run(take_snapshots, sys.argv[1]):
        print(json.dumps(gaps))
