"""An elastic function with grids, buffers, uneven rows and nested loops, and its serial answer."""

import numpy as np

SHAPE, OUTER, INNER = (6, 8), 4, 3
FIRST = np.arange(48.0).reshape(SHAPE) % 11


def uneven_box(rank, size):
    """Columns, of which later ranks get more."""
    start, stop = (SHAPE[1] * r * r // size**2 for r in (rank, rank + 1))
    return slice(None), slice(start, stop)


def smooth(padded):
    """It reads the corners too."""
    return (padded[:-2, :-2] + padded[2:, 2:] + padded[1:-1, 2:] + padded[1:-1, :-2]) / 4


class Clock:
    def __init__(self):
        self.ticks, self.log = 0, []


def medley(world, each_step=None):
    """The sample of checkpoint format 2 was saved by this function, so keep its parameters."""
    return medley_of(world, OUTER, each_step)


def medley_of(world, outer, each_step):
    """`each_step(world, number)` is for whatever a test does to the job, in the inner steps."""
    grid = {"axis": (0, 1), "halo": 1, "periodic": (True, False)}
    u = world.array("u", SHAPE, **grid, init=lambda a, b: FIRST[a[0] : b[0], a[1] : b[1]])
    box = uneven_box(world.rank, world.size)
    mine = np.asfortranarray(FIRST[box]).copy("F")
    v = world.array("v", SHAPE, box=box, buffer=mine)
    loads = world.rows("loads", lambda: np.arange(12)[: 12 * (world.rank == 0)], weight=np.square)
    riders = world.rows(
        "riders",
        lambda: [{"at": n} for n in range(world.rank, 8, world.size)],
        owner=lambda riders: v.owner(0, [rider["at"] for rider in riders]),
    )
    world.keep("clock", clock := Clock(), "ticks", "log")
    hidden, shown = {"steps": 0}, world.state(steps=0)
    hidden["steps"] = shown.steps
    world.before_save(lambda: setattr(shown, "steps", hidden["steps"]))

    def set_boundary(world):
        scratch = world.array("scratch", 3)
        for _ in world.steps(2, name="warm"):
            scratch.local += 1
        level = world.comm.allreduce(scratch.local.sum())
        world.drop("scratch")
        if u.start[1] == 0:
            u.padded[:, 0] = level
        return level

    def begin_step(world, t):
        u.local += t
        clock.log.append(t)

    level = world.phase("boundary", set_boundary)
    for t in world.steps(outer):
        world.phase("begin", begin_step, t)
        for i in world.steps(INNER, name="inner"):
            if each_step:
                each_step(world, t * INNER + i)
            u.update_halo()
            u.local = smooth(u.padded)
            mine += i
            for rider in riders.local:
                assert box[1].start <= rider["at"] < box[1].stop
                mine[0, rider["at"] - box[1].start] += 1
                rider["at"] = (3 * rider["at"] + 1) % 8
            riders.rebalance()
            clock.ticks += 1
            hidden["steps"] += 2
        loads.local = loads.local + 1
    rows = world.comm.allreduce(loads.local.tolist())
    fields = [array.gather() for array in (u, v)]
    if world.rank == 0:
        rest = rows, level, clock.ticks, clock.log, hidden["steps"]
        return repr([[field.tolist() for field in fields], *rest])


def answer(outer=OUTER):
    u, v, steps = FIRST, FIRST.copy(), outer * INNER
    for t in range(outer):
        u = u + t
        for i in range(INNER):
            padded = np.pad(u, ((1, 1), (0, 0)), "wrap")
            u = smooth(np.pad(padded, ((0, 0), (1, 1)), constant_values=((0, 0), (6, 0))))
            v += i
            v[0] += 1  # the riders only change places
    rest = [n + outer for n in range(12)], np.float64(6), steps, [*range(outer)], 2 * steps
    return repr([[u.tolist(), v.tolist()], *rest])
