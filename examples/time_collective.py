"""Time a broadcast from a common start to its end on the last rank.

Timing it on one rank would flatter it: the root returns as soon as it has sent.
"""

import dpm
import numpy as np
from mpi4py import MPI

comm, clock = MPI.COMM_WORLD, dpm.Clock()
data, samples = np.zeros(1 << 15), []
while len(samples) < 50:
    on_time = clock.start_together()
    began = clock.now()
    comm.Bcast(data)
    times = comm.allgather((on_time, began, clock.now()))
    if all(punctual for punctual, _, _ in times):
        samples.append(max(end for _, _, end in times) - min(start for _, start, _ in times))

if comm.rank == 0:
    bound = max(row.error_bound for row in clock.offsets())
    print(
        f"Bcast of 256 KiB: {np.median(samples) * 1e6:.1f} µs; clocks within {bound * 1e6:.2f} µs"
    )
