"""Conjugate gradients on a dense matrix, with a gather buffer and a history of residuals."""

import time

import numpy as np

N = 30
INDEX = np.arange(N)
MATRIX = np.exp(-np.abs(INDEX[:, None] - INDEX)) + np.diag(1 + INDEX / 3)


def dot(comm, a, b):
    return comm.allreduce(a @ b)


def plain(comm):
    parts = np.array_split(INDEX, comm.size)
    rows = MATRIX[parts[comm.rank]]
    x, r, p, whole = np.zeros(len(rows)), np.ones(len(rows)), np.ones(len(rows)), np.empty(N)
    residuals = [float(N)]
    for _ in range(12):
        comm.Allgatherv(p, [whole, [len(part) for part in parts]])
        q = rows @ whole
        alpha = residuals[-1] / dot(comm, p, q)
        x += alpha * p
        r -= alpha * q
        residuals.append(dot(comm, r, r))
        p = r + residuals[-1] / residuals[-2] * p
    return dot(comm, x, x), *residuals[:8]


def ported(world):
    comm, start = world.comm, time.time()
    x = world.array("x", N)
    r, p = (world.array(name, N, init=lambda a, b: np.ones(b - a)) for name in "rp")
    rows, whole, q = MATRIX[x.start : x.stop], np.empty(N), np.empty_like(x.local)
    residuals = world.state(residuals=[float(N)]).residuals
    for _ in world.steps(12):
        comm.Allgatherv(p.local, [whole, p.counts])
        np.dot(rows, whole, out=q)
        alpha = residuals[-1] / dot(comm, p.local, q)
        x.local += alpha * p.local
        r.local -= alpha * q
        residuals.append(dot(comm, r.local, r.local))
        p.local = r.local + residuals[-1] / residuals[-2] * p.local
    print("solved in", time.time() - start)
    return dot(comm, x.local, x.local), *residuals[:8]
