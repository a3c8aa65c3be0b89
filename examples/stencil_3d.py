"""A hot ball cools in a cube, which is split over a 3-D grid of members.

The cube is periodic along x, and its other four faces stay at zero.
"""

import dpm
import numpy as np
from numpy.typing import NDArray

Field = NDArray[np.float64]


def hot_ball(start: tuple[int, ...], stop: tuple[int, ...]) -> Field:
    x, y, z = np.ogrid[tuple(map(slice, start, stop))]
    return 100.0 * ((x - 6) ** 2 + (y - 12) ** 2 + (z - 18) ** 2 < 100)


def laplacian(p: Field) -> Field:
    along_x = p[:-2, 1:-1, 1:-1] + p[2:, 1:-1, 1:-1]
    along_y = p[1:-1, :-2, 1:-1] + p[1:-1, 2:, 1:-1]
    along_z = p[1:-1, 1:-1, :-2] + p[1:-1, 1:-1, 2:]
    return along_x + along_y + along_z - 6 * p[1:-1, 1:-1, 1:-1]


def cool(world: dpm.World, n: int, steps: int) -> Field | None:
    periodic = (True, False, False)
    u = world.array("u", (n, n, n), axis=(0, 1, 2), halo=1, periodic=periodic, init=hot_ball)
    for _ in world.steps(steps):
        u.update_halo()
        u.local += 0.1 * laplacian(u.padded)
    return u.gather()


if __name__ == "__main__":
    result = dpm.run(cool, 32, 100, schedule={30: 4, 71: 3})
    if result is not None:
        print(f"The hottest point is at {result.max():.4f} degrees")
