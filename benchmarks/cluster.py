"""dpm.Cluster against ipyparallel with MPI engines, which get the same MPI settings."""

import logging
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import dpm
import ipyparallel
import psutil
from harness import report

REPEATS, CALLS, IDLE_SECONDS = 3, 200, 5
Figures = dict[str, list[float]]


def timed(call: Callable[[], object], repeats: int = 1) -> float:
    started = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - started) / repeats


def engines_rank() -> int:
    from mpi4py import MPI

    return MPI.COMM_WORLD.rank


def measure_dpm(figures: Figures) -> None:
    started = time.perf_counter()
    with dpm.Cluster(2) as cluster:
        pids = cluster.run(lambda world: [member.pid for member in world.members])
        figures["first"].append(time.perf_counter() - started)
        figures["call"] += [timed(lambda: cluster.run(lambda world: 1), CALLS) for _ in range(3)]

        def busy_seconds() -> float:
            threads = (t for pid in pids for t in Path(f"/proc/{pid}/task").iterdir())
            return sum(int((t / "schedstat").read_text().split()[0]) for t in threads) / 1e9

        before = busy_seconds()
        time.sleep(IDLE_SECONDS)
        figures["idle"].append((busy_seconds() - before) / len(pids))
        figures["add"].append(
            timed(lambda: cluster.resize(4)) + timed(lambda: cluster.run(lambda world: world.rank))
        )


def measure_ipyparallel(figures: Figures) -> None:
    started = time.perf_counter()
    cluster: Any = ipyparallel.Cluster(engines="mpi", n=2, log_level=logging.ERROR)
    cluster.config.MPILauncher.mpi_cmd = [os.environ.get("MPIEXEC", "mpiexec")]
    cluster.config.MPILauncher.mpi_args = ["--oversubscribe", "--bind-to", "none"]
    try:
        cluster.start_cluster_sync()
        client = cluster.connect_client_sync()
        client.wait_for_engines(2, interactive=False)
        view = client[:]
        assert sorted(view.apply_sync(engines_rank)) == [0, 1]
        figures["first"].append(time.perf_counter() - started)
        figures["call"] += [timed(lambda: view.apply_sync(lambda: 1), CALLS) for _ in range(3)]
        started = time.perf_counter()
        cluster.start_engines_sync(2)
        client.wait_for_engines(4, interactive=False)
        client[:].apply_sync(engines_rank)
        figures["add"].append(time.perf_counter() - started)
        client.close()
    finally:
        cluster.stop_cluster_sync()


def main() -> None:
    library = Path(os.environ.get("MPIEXEC", "/usr/bin/mpiexec")).parent.parent / "lib"
    os.environ |= {
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "^openib,ofi,uct,usnic",
        "OMPI_MCA_btl_tcp_if_include": "lo",
        "UCX_MEM_MMAP_HOOK_MODE": "none",
        "LD_LIBRARY_PATH": str(library),  # so that the engines' mpi4py loads that MPI
    }
    ours, theirs = ({name: [] for name in ("first", "call", "add", "idle")} for _ in range(2))
    with tempfile.TemporaryDirectory() as folder:
        os.environ["IPYTHONDIR"] = os.environ["DPM_DIR"] = folder
        for _ in range(REPEATS):
            measure_dpm(ours)
            measure_ipyparallel(theirs)
            psutil.wait_procs(psutil.Process().children(recursive=True), timeout=10)
    for name, key, most in [
        ("first answer from 2 members", "first", 1 / 5),
        ("a trivial call", "call", 1 / 10),
        ("adding 2 members, and a call", "add", 1 / 5),
    ]:
        report(name, ours[key], "ipyparallel", theirs[key], most)
    report("CPU time of an idle member", ours["idle"], "the time it was idle", [IDLE_SECONDS], 0.01)


if __name__ == "__main__":
    main()
