"""A cluster's commands on 2 members, against 2 processes at the ends of multiprocessing's pipes.

`make bench AGAINST=4e16a8f ONLY=commands` compares with the commit at which they were fastest.
"""

import multiprocessing
import os
import tempfile
from multiprocessing.connection import Connection

import dpm
import numpy as np
from harness import report, take_turns


def echo(connection: Connection) -> None:
    while True:
        value = connection.recv()
        if isinstance(value, np.ndarray):
            kept = value
        connection.send(kept if value is None else "done")


def main() -> None:
    pipes = [multiprocessing.Pipe() for _ in range(2)]
    for _, far in pipes:
        multiprocessing.Process(target=echo, args=[far], daemon=True).start()

    def round_trip(value: object = "pass") -> None:
        for near, _ in pipes:
            near.send(value)
        for near, _ in pipes:
            near.recv()

    with tempfile.TemporaryDirectory() as folder:
        os.environ["DPM_DIR"] = folder
        with dpm.Cluster(2) as cluster:
            calls = {
                "a trivial `Cluster.execute`": lambda: cluster.execute("x = 1"),
                "a trivial `Cluster.run`": lambda: cluster.run(lambda world: 1),
                "setting a small variable": lambda: cluster.__setitem__("y", 1),
                "getting a small variable": lambda: cluster["y"],
            }
            *ours, bare = take_turns([*calls.values(), round_trip], 200, 9)
            array = np.arange(12_500_000.0)
            large = [lambda: cluster.__setitem__("a", array), lambda: round_trip(array)]
            large += [lambda: cluster["a"], lambda: round_trip(None)]
            put, sent, got, received = take_turns(large, 1, 3)
    for name, samples in zip(calls, ours, strict=True):
        report(name, samples, "a round trip by pipes", bare, None)
    report("setting a variable of 100 MB", put, "the same by pipes", sent, 1)
    report("getting a variable of 100 MB", got, "the same by pipes", received, 1)


if __name__ == "__main__":
    main()
