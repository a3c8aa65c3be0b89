"""Power iteration on a graph, with links that are parsed when first needed, and an ETA."""

import time

import numpy as np

N = 24


class Graph:
    def __init__(self):
        self._links = None

    @property
    def links(self):
        if self._links is None:
            self._links = np.array([[(i * i + 1) % N, (3 * i + 2) % N, i // 2] for i in range(N)])
        return self._links


class Progress:
    def __init__(self, total):
        self.total, self.started, self.shown_at = total, time.monotonic(), 0.0

    def update(self, step):
        now = time.monotonic()
        if now - self.shown_at > 1e-4:
            self.shown_at = now
            print(f"ETA {(now - self.started) / (step + 1) * (self.total - step):.1f} s")


def iterate(comm, ranks, steps):
    graph, progress = Graph(), Progress(12)
    given, received = np.zeros(N), np.zeros(N)
    for step in steps:
        given[:] = 0
        for page in range(comm.rank, N, comm.size):
            for target in graph.links[page]:
                given[target] += ranks[page] / 3
        comm.Allreduce(given, received)
        ranks[:] = 0.15 / N + 0.85 * received
        progress.update(step)
    return tuple(ranks)


def plain(comm):
    return iterate(comm, np.full(N, 1 / N), range(12))


def ported(world):
    world.scratch("graph._links")
    return iterate(world.comm, world.state(ranks=np.full(N, 1 / N)).ranks, world.steps(12))
