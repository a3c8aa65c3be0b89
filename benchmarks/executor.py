"""dpm.Executor beside other pools, each with its defaults, in a process of its own."""

import contextlib
import json
import logging
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

REPEATS = 3
LEAST_SECONDS = 0.5  # of a measurement of trivial tasks
PEERS = ["mpi4py.futures", "ProcessPoolExecutor", "ipyparallel", "Dask", "executorlib"]


@contextlib.contextmanager
def open_pool(name: str, size: int) -> Iterator[Any]:
    if name == "dpm":
        import dpm

        with dpm.Executor(size) as pool:
            yield pool
    elif name == "mpi4py.futures":
        from mpi4py.futures import MPIPoolExecutor

        with MPIPoolExecutor(size) as pool:
            yield pool
    elif name == "ProcessPoolExecutor":
        with ProcessPoolExecutor(size) as pool:
            yield pool
    elif name == "ipyparallel":
        import ipyparallel

        with ipyparallel.Cluster(n=size, log_level=logging.ERROR) as client:
            yield client.executor()
    elif name == "Dask":
        from distributed import Client

        with Client(n_workers=size, threads_per_worker=1, dashboard_address=None) as client:
            yield client.get_executor(pure=False)
    else:
        from executorlib import SingleNodeExecutor

        # By default it starts a process for each task.
        with SingleNodeExecutor(size, block_allocation=True, hostname_localhost=True) as pool:
            yield pool


def echo(value: Any) -> Any:
    return value


def sleep(seconds: float) -> None:
    import time  # ipyparallel sends a function without its globals

    time.sleep(seconds)


def timed(call: Callable[..., object], *args: Any) -> float:
    started = time.perf_counter()
    call(*args)
    return time.perf_counter() - started


def seconds_each(run: Callable[[int], object]) -> list[float]:
    """Each pool gets as many tasks as keep it busy for a while."""
    count = 50
    while timed(run, count) < LEAST_SECONDS / 2:
        count *= 3
    return [timed(run, count) / count for _ in range(REPEATS)]


def measure(name: str) -> dict[str, list[float]]:
    def submit(count: int) -> None:
        futures = [pool.submit(echo, n) for n in range(count)]
        assert sum(future.result() for future in futures) == count * (count - 1) // 2

    def by_map(count: int) -> None:
        assert sum(pool.map(echo, range(count))) == count * (count - 1) // 2

    def one_by_one(count: int) -> None:
        for n in range(count):
            assert pool.submit(echo, n).result() == n

    def there_and_back() -> None:
        assert pool.submit(echo, array).result()[-1] == array[-1]

    def hand_out() -> None:
        for future in [pool.submit(sleep, nap) for nap in naps]:
            future.result()

    array, chance = np.arange(12_500_000, dtype=float), random.Random(1)
    naps = [chance.lognormvariate(-4.5, 1.5) for _ in range(96)]
    with open_pool(name, 2) as pool:
        list(pool.map(sleep, [0.2] * 4))  # until both workers have started
        figures = {run.__name__: seconds_each(run) for run in (submit, one_by_one)}
        figures["array"] = [timed(there_and_back) for _ in range(REPEATS + 1)][1:]
        for run in (submit, by_map) if name == "dpm" else ():
            for count in 10**5, 10**6:
                figures[f"{run.__name__} {count}"] = [
                    timed(run, count) for _ in range(10**6 // count)[:3]
                ]
    with open_pool(name, 3) as pool:
        list(pool.map(sleep, [0.2] * 6))
        figures["uneven"] = [timed(lambda: list(pool.map(sleep, naps))) for _ in range(3)]
        if name == "dpm":
            figures["handed out"] = [timed(hand_out) for _ in range(3)]
    return figures


def measure_apart(name: str, folder: str) -> dict[str, list[float]]:
    from harness import mpiexec

    library = Path(os.environ.get("MPIEXEC", "/usr/bin/mpiexec")).parent.parent / "lib"
    environment = os.environ | {"IPYTHONDIR": folder, "DPM_DIR": folder}
    environment["LD_LIBRARY_PATH"] = str(library)  # so that the workers' mpi4py loads that MPI
    launch = [*mpiexec(1), "--bind-to", "none"] * (name == "mpi4py.futures")
    path = Path(folder, "figures.json")
    command = [*launch, sys.executable, os.path.abspath(__file__), name, str(path)]
    subprocess.run(command, env=environment, cwd=folder, check=True)
    return json.loads(path.read_text())


def main() -> None:
    from harness import report

    os.environ |= {  # the MPI settings that dpm would choose
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "^openib,ofi,uct,usnic",
        "OMPI_MCA_btl_tcp_if_include": "lo",
        "UCX_MEM_MMAP_HOOK_MODE": "none",
    }
    with tempfile.TemporaryDirectory() as folder:
        ours = measure_apart("dpm", folder)
        peers = {name: measure_apart(name, folder) for name in PEERS}
    for title, key, most in [
        ("a trivial task by submit", "submit", 1 / 2),
        ("one task's round trip", "one_by_one", 1),
        ("100 MB there and back", "array", 1),
        ("96 uneven tasks by map", "uneven", None),
    ]:
        for name in sorted(PEERS, key=lambda name: statistics.median(peers[name][key])):
            target = 1 / 5 if (key, name) == ("submit", "mpi4py.futures") else most
            report(title, ours[key], name, peers[name][key], target)
    report("96 uneven tasks by map", ours["uneven"], "one at a time", ours["handed out"], 1.05)
    for key, title in ("submit", "submit"), ("by_map", "map"):
        more, fewer = ours[f"{key} {10**6}"], ours[f"{key} {10**5}"]
        report(f"a million tasks by {title}", more, "100,000 tasks", fewer, 11)


if __name__ == "__main__":
    if sys.argv[1:]:
        Path(sys.argv[2]).write_text(json.dumps(measure(sys.argv[1])))
    else:
        main()
