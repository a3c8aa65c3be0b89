"""Gravity by direct sums, in a class with a buffer for the forces and a table of timings."""

import time
from collections import defaultdict

import numpy as np

BODIES = np.random.default_rng(3).normal(size=(12, 6))


class Cluster:
    def __init__(self, dt=0.01):
        self.dt, self.time, self.timings = dt, 0.0, defaultdict(float)

    def accelerate(self, comm, bodies):
        start = time.perf_counter()
        everyone = np.concatenate(comm.allgather(bodies[:, :3]))
        self.timings["gather"] += time.perf_counter() - start
        self.forces[:] = 0
        for other in everyone:
            apart = other - bodies[:, :3]
            self.forces += apart / (np.sum(apart**2, axis=1, keepdims=True) + 0.1) ** 1.5

    def evolve(self, comm, bodies, steps):
        self.forces = np.zeros((len(bodies), 3))
        for _ in steps:
            self.accelerate(comm, bodies)
            bodies[:, 3:] += self.dt * self.forces
            bodies[:, :3] += self.dt * bodies[:, 3:]
            self.time += self.dt
        for name, seconds in self.timings.items():
            print(name, seconds)
        return self.time, comm.allreduce(np.sum(bodies**2))


def plain(comm):
    return Cluster().evolve(comm, np.array_split(BODIES, comm.size)[comm.rank].copy(), range(12))


def ported(world):
    cluster = Cluster()
    world.keep("cluster", cluster, "time")
    bodies = world.array("bodies", BODIES.shape, init=lambda a, b: BODIES[a:b])
    return cluster.evolve(world.comm, bodies.local, world.steps(12))
