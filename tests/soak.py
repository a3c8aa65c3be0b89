"""Random resizes, with the data checked at every step and resources checked at the end."""

import os
import random
import statistics
import sys
import time

import dpm
import numpy as np
from support import all_gone, count_communicators

ROWS, MOST_MEMBERS = 997, 6


def resources():
    with open("/proc/self/statm") as file:
        memory = int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return len(os.listdir("/proc/self/fd")), count_communicators(), memory


def change_at_random(world, chance):
    size = chance.choice([n for n in range(1, MOST_MEMBERS + 1) if n != world.size])
    if size < world.size and chance.random() < 0.6:
        world.remove(chance.sample(range(world.size), world.size - size))
    elif chance.random() < 0.3:
        if world.rank == world.size - 1:
            world.request_resize(size)
    else:
        world.resize(size, wait=chance.random() < 0.7)


def soak(world, changes, seed):
    u = world.array("u", (3, ROWS), int, axis=1, halo=1, init=lambda a, b: np.mgrid[:3, a:b][1])
    rows = world.rows("rows", lambda: np.arange(ROWS)[world.rank :: world.size])
    visits, samples = world.tally("visits"), world.tally("samples", [])
    s = world.state(asked=-1, pids=set())
    for step in world.steps():
        assert (u.local == np.arange(u.start, u.stop) + step).all()
        u.local += 1
        u.update_halo()
        visits.add(len(rows.local))
        rows.migrate((rows.local + step) % world.size)
        assert world.comm.allreduce(rows.local.sum()) == sum(range(ROWS))
        if s.asked == world.generation:
            time.sleep(0.005)
            continue
        s.asked = world.generation
        s.pids |= {member.pid for member in world.members if member.id >= 2}
        if world.id < 2:  # the two that live through it all
            samples.add([(world.id, world.generation, *resources())])
        if world.generation == changes:
            break
        change_at_random(world, random.Random(f"{seed} {world.generation}"))
    assert visits.total() == ROWS * (step + 1)
    return samples.total(), s.pids, step


def main():
    changes, seed = (int(word) for word in sys.argv[1:3])
    if not (outcome := dpm.run(soak, changes, seed, progress=False)):
        return
    samples, pids, steps = outcome
    assert all_gone(pids)
    print(f"{changes} resizes in {steps} steps; {len(pids)} spawned processes, all gone")
    for id in range(2):
        # The second fifth against the last: the first includes warming up.
        own = np.array([sample[1:] for sample in samples if sample[0] == id])
        early = own[(own[:, 0] > changes / 5) & (own[:, 0] <= 2 * changes / 5)]
        late = own[own[:, 0] > 4 * changes / 5]
        # A member has a socket for each spawned peer, so that number goes up and down.
        kinds = ("descriptors", MOST_MEMBERS - 1), ("communicators", 1), ("bytes of memory", 2**21)
        for column, (kind, slack) in enumerate(kinds, 1):
            before, after = (statistics.median(part[:, column]) for part in (early, late))
            print(f"member {id}: {before:,.0f} -> {after:,.0f} {kind}")
            assert after <= before + slack


if __name__ == "__main__":
    main()
