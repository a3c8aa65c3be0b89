"""A master adds seven named workers one at a time, then removes rank 1 three times.

Run it with plain `python master_worker.py`. It spawns itself as the worker.
"""

import sys
import time

import dpm

NAMES = ["alder", "birch", "cedar", "elm", "fir", "hazel", "larch"]


def roll_call(job: dpm.Job) -> None:
    """Every member does this after each change, on the new communicator."""
    names = job.comm.gather(job.members[job.comm.rank].name)
    if names:
        print(f"{len(names)} members: {' '.join(names)}", flush=True)


def master(job: dpm.Job) -> None:
    for name in NAMES:
        job.spawn([sys.executable, __file__, "worker"], names=[name])
        roll_call(job)
    for _ in range(3):
        job.remove(1)
        roll_call(job)
    for rank in range(1, job.comm.size):
        job.comm.send("stop", rank)


def worker(job: dpm.Job) -> None:
    if "worker" in sys.argv:  # spawned, so its arrival was a change
        roll_call(job)
    while job.comm and not job.comm.iprobe(source=0):
        time.sleep(0.01)  # a piece of work
        if job.poll() and job.comm:
            roll_call(job)
    if job.comm:
        job.comm.recv(source=0)


if __name__ == "__main__":
    with dpm.Job() as job:
        (master if job.comm.rank == 0 else worker)(job)
