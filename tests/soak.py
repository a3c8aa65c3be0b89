"""soak.py LEAVERS CHANGES SEED: random resizes, with checks of the data and of the resources."""

import os
import random
import sys
import time

import dpm
import numpy as np
from support import all_gone, count_communicators

ROWS, MOST_MEMBERS = 997, 6
# Open MPI keeps memory for each process ever spawned, as it does for a plain Spawn and Merge.
OPEN_MPI_BYTES = 128 * 1024
CHANGE_BYTES = 600  # in world.history, and in the record of the steps between two changes
SAMPLES = 300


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
        is_due = world.generation % max(changes // SAMPLES, 1) == 0
        if is_due and world.id < 2:  # the two that live through it all
            pause = round(1e6 * world.history[-1].pause) if world.generation else 0
            samples.add([(world.id, world.generation, *resources(), pause, len(s.pids))])
        if world.generation == changes:
            break
        change_at_random(world, random.Random(f"{seed} {world.generation}"))
    assert visits.total() == ROWS * (step + 1)
    return samples.total(), s.pids, step


def judge(samples, pids, steps, changes):
    assert all_gone(pids)
    print(f"{changes} resizes in {steps} steps; {len(pids)} spawned processes, all gone")
    for id in range(2):
        # The second fifth against the last: the first includes warming up.
        own = np.array([sample[1:] for sample in samples if sample[0] == id])
        early = own[(own[:, 0] > changes / 5) & (own[:, 0] <= 2 * changes / 5)]
        late = own[own[:, 0] > 4 * changes / 5]
        before, after = np.median(early, axis=0), np.median(late, axis=0)
        slacks = {
            "descriptors": MOST_MEMBERS - 1,  # a socket for each spawned peer comes and goes
            "communicators": 1,
            "bytes of memory": 2**20
            + OPEN_MPI_BYTES * (after[-1] - before[-1])
            + CHANGE_BYTES * (after[0] - before[0]),
        }
        for column, (kind, slack) in enumerate(slacks.items(), 1):
            print(f"  member {id}: {before[column]:,.0f} -> {after[column]:,.0f} {kind}")
            assert after[column] <= before[column] + slack
        print(f"  member {id}: {before[-2]:,.0f} -> {after[-2]:,.0f} µs of pause (not judged)")


def main():
    leavers, changes, seed = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    if outcome := dpm.run(soak, changes, seed, leavers=leavers, progress=False):
        print(f"leavers={leavers}:", end=" ")
        judge(*outcome, changes)


if __name__ == "__main__":
    main()
