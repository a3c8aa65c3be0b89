"""Tasks for the tests of the executor. Workers import this, so it stays light."""

import os
import random
import signal
import socket
import time
from pathlib import Path

import psutil


def square(x):
    return x * x


def draw(seed):
    time.sleep(random.Random(seed).expovariate(2000))
    return random.Random(seed).random()


def hold(gate, value=None):
    """Say that it has begun, and wait for the file `gate`."""
    Path(f"{gate}.{os.getpid()}").touch()
    while not os.path.exists(gate):
        time.sleep(0.005)
    return value


def holders(gate):
    return [int(path.suffix[1:]) for path in Path(gate).parent.glob(f"{Path(gate).name}.*")]


def logged(log, x, seconds=0.0):
    with open(log, "a") as file:
        file.write(f"{x}\n")
    time.sleep(seconds)
    return x * x


def runs(log):
    return sorted(map(int, Path(log).read_text().split())) if os.path.exists(log) else []


def crash(log=os.devnull):
    logged(log, 0)
    os.kill(os.getpid(), signal.SIGKILL)


def host_of(seconds=0.0):
    time.sleep(seconds)
    return socket.gethostname()


def status(pool):
    return pool._ledger.link.ask({"ask": "status"})


def pids(pool):
    return [member["pid"] for member in status(pool)["members"]]


def manager_of(pool):
    return psutil.Process(pool._ledger.link._process.pid)
