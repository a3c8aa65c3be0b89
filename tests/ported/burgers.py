"""Finite volumes with an adaptive step, a check of the mass, and a line appended for each step."""

import datetime
import functools

import numpy as np
from mpi4py import MPI

N = 40


@functools.lru_cache
def spacing(cells):
    return 2 * np.pi / cells


def hump(start, stop):
    return 1.5 + np.sin(np.arange(start, stop) * spacing(N))


def advance(comm, u, flux):
    dt = 0.4 * spacing(N) / comm.allreduce(u.max(), MPI.MAX)
    flux[1:] = u**2 / 2
    flux[0] = comm.sendrecv(
        flux[-1], (comm.rank + 1) % comm.size, source=(comm.rank - 1) % comm.size
    )
    u -= dt / spacing(N) * np.diff(flux)
    return dt


def note(comm, t):
    if comm.rank == 0:
        with open("times.txt", "a") as file:
            file.write(f"{t:.6f}\n")


def plain(comm):
    part = np.array_split(range(N), comm.size)[comm.rank]
    u, t = hump(part[0], part[-1] + 1), 0.0
    flux, mass = np.empty(len(u) + 1), comm.allreduce(u.sum())
    for _ in range(12):
        t += advance(comm, u, flux)
        note(comm, t)
    return t, comm.allreduce(u.sum()) / mass, comm.allreduce(u @ u)


def ported(world):
    comm, began = world.comm, datetime.datetime.now()
    u, s = world.array("u", N, init=hump), world.state(t=0.0)
    flux = np.empty(len(u.local) + 1)
    mass = world.once("mass", lambda: comm.allreduce(u.local.sum()))
    for _ in world.steps(12):
        s.t += advance(comm, u.local, flux)
        note(comm, s.t)
    print("took", datetime.datetime.now() - began)
    return s.t, comm.allreduce(u.local.sum()) / mass, comm.allreduce(u.local @ u.local)
