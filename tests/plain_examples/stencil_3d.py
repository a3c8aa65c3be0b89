"""examples/stencil_3d.py in plain mpi4py."""

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

Field = NDArray[np.float64]


def hot_ball(box: tuple[slice, ...]) -> Field:
    x, y, z = np.ogrid[box]
    return 100.0 * ((x - 6) ** 2 + (y - 12) ** 2 + (z - 18) ** 2 < 100)


def laplacian(p: Field) -> Field:
    along_x = p[:-2, 1:-1, 1:-1] + p[2:, 1:-1, 1:-1]
    along_y = p[1:-1, :-2, 1:-1] + p[1:-1, 2:, 1:-1]
    along_z = p[1:-1, 1:-1, :-2] + p[1:-1, 1:-1, 2:]
    return along_x + along_y + along_z - 6 * p[1:-1, 1:-1, 1:-1]


def cool(comm: MPI.Intracomm, n: int, steps: int) -> Field | None:
    cart = comm.Create_cart(MPI.Compute_dims(comm.size, 3), periods=(True, False, False))
    places = zip(cart.coords, cart.dims, strict=True)
    box = tuple(slice(n * i // parts, n * (i + 1) // parts) for i, parts in places)
    u = np.pad(hot_ball(box), 1)
    for _ in range(steps):
        for axis in range(3):
            planes = np.moveaxis(u, axis, 0)
            ghosts = planes[[0, -1]].copy()
            low, high = cart.Shift(axis, 1)
            cart.Sendrecv(planes[-2].copy(), high, recvbuf=ghosts[0], source=low)
            cart.Sendrecv(planes[1].copy(), low, recvbuf=ghosts[1], source=high)
            planes[[0, -1]] = ghosts
        u[1:-1, 1:-1, 1:-1] += 0.1 * laplacian(u)
    whole = np.zeros((n, n, n))
    whole[box] = u[1:-1, 1:-1, 1:-1]
    return comm.reduce(whole)


if __name__ == "__main__":
    result = cool(MPI.COMM_WORLD, 32, 100)
    if result is not None:
        print(f"The hottest point is at {result.max():.4f} degrees")
