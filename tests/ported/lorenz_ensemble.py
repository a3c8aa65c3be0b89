"""An ensemble under Runge-Kutta 4, with a decorator that profiles and a dict of stages."""

import functools
import time
from dataclasses import dataclass

import numpy as np

STARTS = 1 + np.random.default_rng(7).random((8, 3))
PROFILE = {}


def profiled(fn):
    @functools.wraps(fn)
    def wrapper(*args):
        start = time.perf_counter()
        result = fn(*args)
        PROFILE[fn.__name__] = PROFILE.get(fn.__name__, 0.0) + time.perf_counter() - start
        return result

    return wrapper


@dataclass
class Lorenz:
    sigma: float = 10.0
    rho: float = 28.0
    beta: float = 8 / 3

    @profiled
    def slope(self, state, out):
        x, y, z = state.T
        out[:, 0] = self.sigma * (y - x)
        out[:, 1] = x * (self.rho - z) - y
        out[:, 2] = x * y - self.beta * z


def integrate(comm, state, steps, dt=0.01):
    model, k = Lorenz(), {stage: np.empty_like(state) for stage in (1, 2, 3, 4)}
    for _ in steps:
        model.slope(state, k[1])
        model.slope(state + dt / 2 * k[1], k[2])
        model.slope(state + dt / 2 * k[2], k[3])
        model.slope(state + dt * k[3], k[4])
        state += dt / 6 * (k[1] + 2 * k[2] + 2 * k[3] + k[4])
    print(PROFILE)
    return tuple(comm.allreduce(state.sum(axis=0)))


def plain(comm):
    return integrate(comm, STARTS[comm.rank :: comm.size].copy(), range(12))


def ported(world):
    members = world.rows("members", lambda: STARTS[world.rank :: world.size])
    return integrate(world.comm, members.local, world.steps(12))
