"""An elastic function that uses every kind of declared data, and its answer in plain NumPy."""

import numpy as np

SHAPE = 6, 40


def first_field(start, stop):
    return np.arange(SHAPE[0])[:, None] + np.arange(start, stop) % 7.0


def noise(step):
    return (step * 7919) % 13


def mixture(world, steps, each_step=None):
    """`each_step(world, step)` is for whatever a test does to the job."""
    u = world.array("u", SHAPE, axis=1, halo=1, init=first_field)
    ring = world.array("ring", 12, np.int64, halo=1, periodic=True, init=np.arange)
    beads = world.rows("beads", lambda: np.arange(10)[world.rank :: world.size])
    words = world.rows("words", lambda: [{"n": n} for n in range(world.rank, 5, world.size)])
    work, s = world.tally("work"), world.state(total=0)
    token = world.once("token", lambda: "made")
    for _ in world.steps(1, name="boundary"):
        if u.start == 0:
            u.padded[:, 0] = 100
    for step in world.steps(steps):
        if each_step:
            each_step(world, step)
        u.update_halo()
        u.local = (u.padded[:, :-2] + u.padded[:, 2:]) / 2
        ring.update_halo()
        ring.local = ring.padded[:-2] + noise(step)
        beads.local = beads.local + 1
        beads.migrate(beads.local % world.size)
        for word in words.local:
            word["n"] += 2
        work.add(len(ring.local))
        s.total += world.comm.allreduce(int(ring.local.sum()))
    field, turned = u.gather(), ring.gather()
    every_bead = sorted(world.comm.allreduce(beads.local.tolist()))
    every_word = sorted(world.comm.allreduce([word["n"] for word in words.local]))
    totals = [work.total(), s.total, token]
    if world.rank == 0:
        return repr([field.tolist(), turned.tolist(), every_bead, every_word, totals])


def answer(steps):
    u, ring, total = first_field(0, SHAPE[1]), np.arange(12), 0
    for step in range(steps):
        padded = np.pad(u, ((0, 0), (1, 1)), constant_values=((0, 0), (100, 0)))
        u = (padded[:, :-2] + padded[:, 2:]) / 2
        ring = np.roll(ring, 1) + noise(step)
        total += int(ring.sum())
    beads, words = [n + steps for n in range(10)], [n + 2 * steps for n in range(5)]
    return repr([u.tolist(), ring.tolist(), beads, words, [12 * steps, total, "made"]])
