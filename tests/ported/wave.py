"""A string with three time levels and persistent requests for its ghosts."""

import numpy as np
from mpi4py import MPI

N, C2 = 32, 0.25


def pluck(start, stop):
    return np.exp(-((np.arange(start, stop) - N / 3) ** 2) / 8)


def connect(comm, outgoing, ghosts):
    left, right = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size
    return [
        comm.Recv_init(ghosts[:1], left, 0),
        comm.Recv_init(ghosts[1:], right, 1),
        comm.Send_init(outgoing[1:], right, 0),
        comm.Send_init(outgoing[:1], left, 1),
    ]


def vibrate(comm, u, old, steps, own):
    outgoing, ghosts, padded = np.empty(2), np.empty(2), np.empty(len(u) + 2)
    requests = [own(request) for request in connect(comm, outgoing, ghosts)]
    for _ in steps:
        outgoing[:] = u[0], u[-1]
        MPI.Prequest.Startall(requests)
        MPI.Request.Waitall(requests)
        padded[1:-1] = u
        padded[0], padded[-1] = ghosts
        new = 2 * u - old + C2 * (padded[:-2] - 2 * u + padded[2:])
        old[:], u[:] = u, new
    return (comm.allreduce(u @ u),)


def plain(comm):
    part = np.array_split(range(N), comm.size)[comm.rank]
    u = pluck(part[0], part[-1] + 1)
    return vibrate(comm, u, u.copy(), range(12), lambda request: request)


def ported(world):
    u, old = world.array("u", N, init=pluck), world.array("old", N, init=pluck)
    return vibrate(world.comm, u.local, old.local, world.steps(12), world.own)
