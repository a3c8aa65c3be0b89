"""Threads that read, write and print while the job saves, rehearses or resizes."""

import pytest

BUSY = """
import logging, pathlib, sys, threading
import dpm
from mpi4py import MPI

logging.basicConfig(filename=f"log{MPI.COMM_WORLD.rank}", format="%(message)s")

def work(name, stop):
    count = 0
    while not stop.is_set():
        assert pathlib.Path("rate").read_text() == "2"
        with open(f"{name}.{count % 20}", "a") as file:
            file.write("line\\n")
        sys.stderr.write("@\\n")  # mpiexec can put an unfinished line on the other stream
        logging.warning(name)
        count += 1
    lines = sum(it.read_text().count("line") for it in pathlib.Path().glob(f"{name}.*"))
    logged = pathlib.Path(f"log{name[1]}").read_text().split().count(name)
    assert count == lines == logged, (count, lines, logged)
    sys.stdout.write(f"{count}\\n")

def main(world):
    u = world.array("u", 8)
    world.comm.allreduce(u.local.sum())  # so that it is rehearsed
    print("set-up")
    stop, threads = threading.Event(), []
    world.scratch("stop", "threads")
    for step in world.steps(30):
        u.local += 1
        for letter in "ab" if step == 0 else "":
            threads.append(threading.Thread(target=work, args=[f"{letter}{world.rank}", stop]))
            threads[-1].start()
    stop.set()
    for thread in threads:
        thread.join()

sys.setswitchinterval(1e-5)
dpm.run(main, checkpoint="saved", checkpoint_every=3)
"""

WRITER = """
import os, queue, threading
import dpm

def write(waiting):
    while (step := waiting.get()) is not None:
        with open(f"frame{step}", "w") as file:
            print(step, file=file)

def main(world):
    u = world.array("u", 8)
    world.comm.allreduce(u.local.sum())  # so that it is rehearsed
    waiting = queue.Queue()
    world.scratch("waiting")
    writer = threading.Thread(target=write, args=[waiting], name="writer")
    writer.start()
    try:
        for step in world.steps(20):
            u.local += 1
            if world.rank == 0:
                waiting.put(step)
    except dpm.UsageError as error:
        print(error)
    CLAUSE:
        waiting.put(None)
        writer.join()
    return True

if dpm.run(main, OPTIONS):
    print(sum(name.startswith("frame") for name in os.listdir()))
"""
SAVES, GROWS = "checkpoint='saved', checkpoint_every=3", "size=1, schedule={10: 2}"


def test_nothing_that_they_write_is_lost_and_no_call_of_theirs_fails(launcher):
    launcher.write("2", "rate")
    done = launcher.python(BUSY)
    assert not done.stderr.replace("@", "").strip() and done.stdout.count("set-up") == 2
    counts = [int(it) for it in done.stdout.replace("set-up", "").split()]
    assert len(counts) == 4 and done.stderr.count("@") == sum(counts) > 0


@pytest.mark.parametrize(
    ("clause", "options"), [("if True", SAVES), ("finally", SAVES), ("finally", GROWS)]
)
def test_a_writer_that_the_set_up_starts_does_not_hold_up_the_exit(launcher, clause, options):
    script = WRITER.replace("CLAUSE", clause).replace("OPTIONS", options)
    assert launcher.python(script).stdout == "20\n"


def test_a_resize_that_would_leave_it_waiting_is_refused(launcher):
    script = WRITER.replace("CLAUSE", "if True").replace("OPTIONS", GROWS)
    said = launcher.python(script, status=None).stdout
    assert "starts the thread 'writer' before its loop, and nothing ends it" in said
