"""dpm.rollup of bytes against mpi4py's gather, each with a barrier so that calls do not overlap."""

import dpm
from harness import race, report
from mpi4py import MPI

COMM = MPI.COMM_WORLD


def compare(label: str, data: bytes, repeats: int) -> None:
    ours, theirs = race(
        [
            lambda: (dpm.rollup(data, COMM), COMM.Barrier()),
            lambda: (COMM.gather(data), COMM.Barrier()),
        ],
        repeats,
    )
    report(f"rollup, {label}, {COMM.size} ranks", ours, "`comm.gather`", theirs, 1)


compare("100 B", b"x" * 100, 2000 if COMM.size == 2 else 200)
compare("1 MiB", b"x" * 2**20, 10)
