"""A cluster's small commands on 2 members, against a bare round trip to 2 processes.

`make bench AGAINST=4e16a8f ONLY=commands` compares with the commit at which they were fastest.
"""

import multiprocessing
import os
import tempfile
from multiprocessing.connection import Connection

import dpm
from harness import report, take_turns


def echo(connection: Connection) -> None:
    while True:
        connection.send(connection.recv())


def main() -> None:
    pipes = [multiprocessing.Pipe() for _ in range(2)]
    for _, far in pipes:
        multiprocessing.Process(target=echo, args=[far], daemon=True).start()

    def round_trip() -> None:
        for near, _ in pipes:
            near.send("pass")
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
    for name, samples in zip(calls, ours, strict=True):
        report(name, samples, "a round trip by pipes", bare, None)


if __name__ == "__main__":
    main()
