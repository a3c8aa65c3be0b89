"""How far the members' loads are from their mean, once weighted rows have been dealt out."""

import dpm
import numpy as np
from harness import report

ROWS, SEEDS = 1_000_000, 5


def draw_costs(seed: int) -> np.ndarray:
    """A cluster of rows costs 20 times as much as the rest, and single rows vary widely."""
    cluster = 1 + 19 * np.exp(-(((np.arange(ROWS) / ROWS - 0.3) / 0.05) ** 2))
    return cluster * np.random.default_rng(seed).lognormal(size=ROWS)


def find_worst(world: dpm.World, costs: np.ndarray) -> float:
    """Return the largest distance of a load from the mean, at any of the sizes."""
    rows = world.rows("rows", lambda: costs[: ROWS * (world.rank == 0)], weight=lambda own: own)
    s = world.state(worst=0.0)
    for _ in world.steps(4):
        loads = np.array(world.comm.allgather(rows.local.sum()))
        s.worst = max(s.worst, abs(loads - loads.mean()).max())
    return s.worst


if __name__ == "__main__":
    drawn = [draw_costs(seed) for seed in range(SEEDS)]
    options = {"size": 2, "schedule": {1: 4, 2: 3, 3: 2}, "result": "all"}
    distance, heaviest = max(
        ((dpm.run(find_worst, costs, **options), costs.max()) for costs in drawn),
        key=lambda pair: pair[0] / pair[1],
    )
    report("weighted rows, a load from the mean", [distance], "the heaviest row", [heaviest], 1, "")
