"""Lloyd's algorithm, with sums that are reduced in place."""

import numpy as np
from mpi4py import MPI

POINTS = np.random.default_rng(5).normal(size=(200, 2)) * [1, 3]


def improve(comm, points, centres, sums, counts):
    labels = np.argmin(((points[:, None] - centres) ** 2).sum(axis=2), axis=1)
    sums.fill(0)
    np.add.at(sums, labels, points)
    counts[:] = np.bincount(labels, minlength=len(centres))
    comm.Allreduce(MPI.IN_PLACE, sums)
    comm.Allreduce(MPI.IN_PLACE, counts)
    return sums / counts[:, None]


def plain(comm):
    points, centres = POINTS[comm.rank :: comm.size], POINTS[:5]
    sums, counts = np.empty((5, 2)), np.empty(5)
    for _ in range(12):
        centres = improve(comm, points, centres, sums, counts)
    return *centres.flat, *counts


def ported(world):
    points, s = POINTS[world.rank :: world.size], world.state(centres=POINTS[:5])
    sums, counts = np.empty((5, 2)), np.empty(5)
    for _ in world.steps(12):
        s.centres = improve(world.comm, points, s.centres, sums, counts)
    return *s.centres.flat, *counts
