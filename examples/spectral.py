"""Two phases separate (the Allen-Cahn equation), by a spectral method with mpi4py-fft.

The state is the spectrum, in the pencils and the memory that mpi4py-fft has chosen.
"""

import dpm
import numpy as np
from mpi4py_fft import PFFT, newDistArray
from numpy.typing import NDArray

DT, WIDTH = 0.1, 0.2


def separate(world: dpm.World, n: int, steps: int) -> NDArray[np.complex128] | None:
    fft = world.own(PFFT(world.comm, (n, n, n)))
    x, y, z = (2 * np.pi / n * i for i in np.ogrid[fft.local_slice(False)])
    k_squared = sum(np.minimum(i, n - i) ** 2 for i in np.ogrid[fft.local_slice(True)])

    u_hat = newDistArray(fft, True)
    fft.forward(0.05 + 0.3 * np.sin(x + 2 * y) * np.cos(z) + 0.2 * np.cos(3 * x), u_hat)
    # After a resize, this replaces those first values with the job's present ones.
    spectrum = world.array("u_hat", fft.global_shape(True), box=fft.local_slice(True), buffer=u_hat)
    for _ in world.steps(steps):
        u = fft.backward(u_hat)
        u_hat += DT * fft.forward(u - u**3)
        u_hat /= 1 + DT * WIDTH**2 * k_squared
    return spectrum.gather()


if __name__ == "__main__":
    result = dpm.run(separate, 32, 40, schedule={10: 4, 25: 3})
    if result is not None:
        print(f"The mean of the field is {result[0, 0, 0].real:.6f}")
