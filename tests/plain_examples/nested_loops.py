"""examples/nested_loops.py in plain mpi4py."""

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray


class Rod:
    def __init__(self, n: int) -> None:
        self.n = n
        self.time, self.dt, self.sweeps = 0.0, 0.2, 0

    def begin_step(self) -> None:
        self.old = self.u[1:-1].copy()
        self.dt *= 1.5
        self.time += self.dt

    def sweep(self, comm: MPI.Intracomm) -> float:
        comm.Sendrecv(self.u[1:2], self.left, recvbuf=self.u[-1:], source=self.right)
        comm.Sendrecv(self.u[-2:-1], self.right, recvbuf=self.u[:1], source=self.left)
        neighbours = self.u[:-2] + self.u[2:]
        new = (self.old + self.dt * neighbours) / (1 + 2 * self.dt)
        change = abs(new - self.u[1:-1]).max()
        self.u[1:-1] = new
        self.sweeps += 1
        return comm.allreduce(change, max)

    def run(self, comm: MPI.Intracomm, steps: int) -> tuple[float, int, NDArray[np.float64]]:
        self.u = np.pad(np.array_split(np.arange(float(self.n)), comm.size)[comm.rank], 1)
        self.left, self.right = comm.Create_cart([comm.size]).Shift(0, 1)
        for _ in range(steps):
            self.begin_step()
            while self.sweep(comm) >= 1e-6:
                pass
        return self.time, self.sweeps, np.concatenate(comm.allgather(self.u[1:-1]))


if __name__ == "__main__":
    time, sweeps, u = result = Rod(100).run(MPI.COMM_WORLD, 6)
    if MPI.COMM_WORLD.rank == 0:
        print(f"At time {time:.2f}, after {sweeps} sweeps, the hottest point is at {u.max():.4f}")
