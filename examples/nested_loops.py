"""A solver written as a class: implicit time steps, each of which iterates until it converges.

The job can resize, save and recover between any two iterations.
"""

import dpm
import numpy as np
from numpy.typing import NDArray


class Rod:
    """Heat in a rod with cold ends, by backward Euler with a growing time step."""

    def __init__(self, n: int) -> None:
        self.n = n
        self.time, self.dt, self.sweeps = 0.0, 0.2, 0

    def begin_step(self, world: dpm.World) -> None:
        self.old.local = self.u.local
        self.dt *= 1.5
        self.time += self.dt

    def sweep(self, world: dpm.World) -> float:
        """Do one Jacobi iteration, and return the largest change."""
        self.u.update_halo()
        neighbours = self.u.padded[:-2] + self.u.padded[2:]
        new = (self.old.local + self.dt * neighbours) / (1 + 2 * self.dt)
        change = abs(new - self.u.local).max()
        self.u.local = new
        self.sweeps += 1
        return world.comm.allreduce(change, max)

    def run(self, world: dpm.World, steps: int) -> tuple[float, int, NDArray[np.float64] | None]:
        self.u = world.array("u", self.n, halo=1, init=np.arange)
        self.old = world.array("old", self.n)
        world.keep("rod", self, "time", "dt", "sweeps")
        for _ in world.steps(steps):
            # A resize in the inner loop comes back through here, and must not begin the step again.
            world.phase("begin", self.begin_step)
            for _ in world.steps(name="jacobi"):
                if self.sweep(world) < 1e-6:
                    break
        return self.time, self.sweeps, self.u.gather()


if __name__ == "__main__":
    # Each resize comes in the first time step that needs so many iterations.
    if result := dpm.run(Rod(100).run, 6, schedule={("jacobi", 20): 4, ("jacobi", 41): 3}):
        time, sweeps, u = result
        print(f"At time {time:.2f}, after {sweeps} sweeps, the hottest point is at {u.max():.4f}")
