"""Gradient descent with momentum and early stopping, which logs the loss to a file."""

import numpy as np

RNG = np.random.default_rng(11)
FEATURES = RNG.normal(size=(120, 4))
LABELS = FEATURES @ [1, -2, 0.5, 0] + RNG.normal(size=120) > 0


def gradient_and_loss(comm, weights, local, total):
    x, y = FEATURES[comm.rank :: comm.size], LABELS[comm.rank :: comm.size]
    p = 1 / (1 + np.exp(-x @ weights))
    local[:-1] = x.T @ (p - y)
    local[-1] = -np.log(np.where(y, p, 1 - p)).sum()
    comm.Allreduce(local, total)
    return total[:-1] / len(LABELS), total[-1] / len(LABELS)


def plain(comm):
    weights, velocity, best = np.zeros(4), np.zeros(4), np.inf
    local, total = np.empty(5), np.empty(5)
    with open("loss.txt" if comm.rank == 0 else "/dev/null", "w") as log:
        print("epoch loss", file=log)
        for epoch in range(12):
            gradient, loss = gradient_and_loss(comm, weights, local, total)
            print(epoch, f"{loss:.6f}", file=log)
            if loss > best:
                break
            best, velocity = loss, 0.5 * velocity - gradient
            weights += velocity
    return best, *weights


def ported(world):
    s = world.state(weights=np.zeros(4), velocity=np.zeros(4), best=np.inf)
    local, total = np.empty(5), np.empty(5)
    log = world.open("loss.txt") if world.rank == 0 else None
    if log:
        print("epoch loss", file=log)
    for epoch in world.steps(12):
        gradient, loss = gradient_and_loss(world.comm, s.weights, local, total)
        if log:
            print(epoch, f"{loss:.6f}", file=log)
        if loss > s.best:
            break
        s.best, s.velocity = loss, 0.5 * s.velocity - gradient
        s.weights += s.velocity
    return s.best, *s.weights
