"""examples/hdf5_output.py in plain mpi4py."""

import h5py
import numpy as np
from mpi4py import MPI

STEPS_PER_FRAME = 5


def drift(comm: MPI.Intracomm, path: str, n: int, frames: int) -> None:
    start, stop = n * comm.rank // comm.size, n * (comm.rank + 1) // comm.size
    behind, ahead = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size
    x, y = np.mgrid[start - 1 : stop, :n] / n
    u = np.exp(-50 * ((x - 0.3) ** 2 + (y - 0.5) ** 2))
    speed = np.sin(np.linspace(0, np.pi, n))
    with h5py.File(path, "w", driver="mpio", comm=comm) as file:
        file.create_dataset("u", (frames, n, n), "f8")
        for frame in range(frames):
            for _ in range(STEPS_PER_FRAME):
                comm.Sendrecv(u[-1], ahead, recvbuf=u[0], source=behind)
                u[1:] -= speed * (u[1:] - u[:-1])
            file["u"][frame, start:stop] = u[1:]


if __name__ == "__main__":
    drift(MPI.COMM_WORLD, "drift.h5", 64, 20)
