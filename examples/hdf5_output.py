"""A pulse drifts round a channel, and all members write its frames to one file with h5py.

It needs an h5py that was built with MPI.
"""

import dpm
import h5py
import numpy as np
from numpy.typing import NDArray

STEPS_PER_FRAME = 5


def drift(world: dpm.World, path: str, n: int, frames: int) -> None:
    def pulse(start: int, stop: int) -> NDArray[np.float64]:
        x, y = np.mgrid[start:stop, :n] / n
        return np.exp(-50 * ((x - 0.3) ** 2 + (y - 0.5) ** 2))

    def create_file() -> None:
        with h5py.File(path, "w", driver="mpio", comm=world.comm) as file:
            file.create_dataset("u", (frames, n, n), "f8")

    u = world.array("u", (n, n), halo=1, periodic=True, init=pulse)
    speed = np.sin(np.linspace(0, np.pi, n))  # in cells for each step
    world.once("create the file", create_file)
    for frame in world.steps(frames):
        for _ in range(STEPS_PER_FRAME):
            u.update_halo()
            u.local -= speed * (u.local - u.padded[:-2])
        # Each frame has its own place, so it does no harm if a resumed run writes one again.
        with h5py.File(path, "r+", driver="mpio", comm=world.comm) as file:
            file["u"][frame, u.start : u.stop] = u.local


if __name__ == "__main__":
    dpm.run(drift, "drift.h5", 64, 20, schedule={5: 4, 12: 3})
