"""The ocean of a coupled model. It resizes, and the coupling goes on.

Launch it with the atmosphere: `mpiexec -n 2 python ocean.py : -n 1 python atmosphere.py`.
"""

import dpm
import numpy as np
from mpi4py import MPI

POINTS, DAYS = 64, 30


def ocean(world: dpm.World) -> float | None:
    coupling = world.context  # only rank 0 uses it, and keep_root makes that a launch process
    sea = world.array("sea", POINTS, halo=1, periodic=True)
    for _ in world.steps(DAYS):
        surface, heating = sea.gather(), np.empty(POINTS)
        if world.rank == 0:
            coupling.Sendrecv(surface, 1 - coupling.rank, recvbuf=heating)
        world.comm.Bcast(heating)
        sea.update_halo()
        sea.local = (sea.padded[:-2] + sea.padded[2:]) / 2 + heating[sea.start : sea.stop]
    surface = sea.gather()
    return None if surface is None else float(surface.max())


if __name__ == "__main__":
    own = dpm.handshake(["ocean"])["ocean"]
    coupling = dpm.handshake(["coupling"] if own.rank == 0 else []).get("coupling", MPI.COMM_NULL)
    warmest = dpm.run(ocean, comm=own, schedule={10: 4, 20: 1}, keep_root=True, context=coupling)
    if own.rank == 0:
        print(f"The warmest water is at {warmest!r} degrees")
