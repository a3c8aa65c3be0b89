"""examples/spectral.py in plain mpi4py."""

import numpy as np
from mpi4py import MPI
from mpi4py_fft import PFFT, newDistArray
from numpy.typing import NDArray

DT, WIDTH = 0.1, 0.2


def separate(comm: MPI.Intracomm, n: int, steps: int) -> NDArray[np.complex128] | None:
    fft = PFFT(comm, (n, n, n))
    x, y, z = (2 * np.pi / n * i for i in np.ogrid[fft.local_slice(False)])
    k_squared = sum(np.minimum(i, n - i) ** 2 for i in np.ogrid[fft.local_slice(True)])

    u_hat = newDistArray(fft, True)
    fft.forward(0.05 + 0.3 * np.sin(x + 2 * y) * np.cos(z) + 0.2 * np.cos(3 * x), u_hat)
    for _ in range(steps):
        u = fft.backward(u_hat)
        u_hat += DT * fft.forward(u - u**3)
        u_hat /= 1 + DT * WIDTH**2 * k_squared
    whole = np.zeros(fft.global_shape(True), complex)
    whole[fft.local_slice(True)] = u_hat
    return comm.reduce(whole)


if __name__ == "__main__":
    result = separate(MPI.COMM_WORLD, 32, 40)
    if result is not None:
        print(f"The mean of the field is {result[0, 0, 0].real:.6f}")
