"""Laplace's equation, with its own halo exchange, timers and a progress print."""

import numpy as np
from mpi4py import MPI

NX, NY = 24, 10


def exchange(comm, grid):
    up = comm.rank - 1 if comm.rank else MPI.PROC_NULL
    down = comm.rank + 1 if comm.rank < comm.size - 1 else MPI.PROC_NULL
    comm.Sendrecv(grid[1], up, recvbuf=grid[-1], source=down)
    comm.Sendrecv(grid[-2], down, recvbuf=grid[0], source=up)


def solve(comm, grid, steps):
    if comm.rank == 0:
        grid[0] = 1.0
    new = grid.copy()
    mine, error = np.zeros(1), np.zeros(1)
    t_comm = t_calc = 0.0
    for it in steps:
        t0 = MPI.Wtime()
        exchange(comm, grid)
        t1 = MPI.Wtime()
        new[1:-1, 1:-1] = (grid[:-2, 1:-1] + grid[2:, 1:-1] + grid[1:-1, :-2] + grid[1:-1, 2:]) / 4
        mine[0] = np.abs(new[1:-1, 1:-1] - grid[1:-1, 1:-1]).max()
        grid[1:-1, 1:-1] = new[1:-1, 1:-1]
        comm.Allreduce(mine, error, MPI.MAX)
        t_comm += t1 - t0
        t_calc += MPI.Wtime() - t1
        if comm.rank == 0 and it % 5 == 0:
            print(f"{it:4d} {error[0]:.3e}")
    print(f"communication {t_comm:.3f} s, computing {t_calc:.3f} s")
    return comm.allreduce(grid[1:-1].sum()), error[0]


def plain(comm):
    rows = len(np.array_split(range(NX), comm.size)[comm.rank])
    return solve(comm, np.zeros((rows + 2, NY)), range(12))


def ported(world):
    return solve(world.comm, world.array("grid", (NX, NY), halo=1).padded, world.steps(12))
