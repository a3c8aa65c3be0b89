"""What a loop within a loop costs: a step of the inner one, and opening it."""

import itertools

import dpm
import numpy as np
from harness import race, report

STEPS, LOOPS = 100_000, 500


def measure(world: dpm.World) -> None:
    world.array("u", (256, 16), halo=1)
    names, one, total = map(str, itertools.count()), np.ones(1), np.empty(1)

    def plain() -> None:
        for _ in world.steps(STEPS, name=next(names)):
            pass

    def nested(outer: int, inner: int) -> None:
        for _ in world.steps(outer, name=next(names)):
            for _ in world.steps(inner, name="inner"):
                pass

    def reduce() -> None:
        for _ in range(LOOPS):
            world.comm.Allreduce(one, total)

    alone, within, opened, reduced = np.array(
        race([plain, lambda: nested(1, STEPS), lambda: nested(LOOPS, 1), reduce], 1)
    )
    report("a step of an inner loop", within / STEPS, "a step of a loop alone", alone / STEPS, None)
    report("an inner loop of one step", opened / LOOPS, "mpi4py Allreduce", reduced / LOOPS, None)


if __name__ == "__main__":
    dpm.run(measure)
