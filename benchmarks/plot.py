"""Draw docs/performance.svg from the tables of docs/performance.md."""

from pathlib import Path

import matplotlib.pyplot as plt
from run import PREFIXES

DOCS = Path(__file__).resolve().parent.parent / "docs"
SHOWN = [  # each row's measure and baseline
    ("a step with no resize", "mpi4py Allreduce"),
    ("exchange, 1 KiB, 2 ranks", "NBX in mpi4py"),
    ("a trivial task by submit", "ProcessPoolExecutor"),
    ("grow 2 → 4, parked launch processes", "blocking Spawn + Merge"),
    ("a handover of 32 KiB, by TCP", "save, stop and relaunch"),
    ("recovery with a parked spare", "a relaunch"),
    ("grow 2 → 4 with 1 GiB", "save, stop and relaunch"),
    ("the stop for a checkpoint of 1 GiB", "`numpy.save` and `fsync`"),
]


def seconds(cell: str) -> float:
    number, unit, *_ = cell.split()
    return float(number) * next(scale for scale, prefix in PREFIXES if unit == f"{prefix}s")


def main() -> None:
    lines = (DOCS / "performance.md").read_text().splitlines()
    rows = [line.strip("| ").split(" | ") for line in lines if line.startswith("| ")]
    times = {(row[0], row[2]): (row[1], row[3]) for row in rows if len(row) == 5}
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "dpm"})
    figure, axes = plt.subplots(figsize=(9, 3.8), layout="constrained")
    for place, (measure, baseline) in enumerate(SHOWN):
        ours, theirs = map(seconds, times[measure, baseline])
        axes.plot([ours, theirs], [place, place], color="lightgray", zorder=0)
        axes.scatter(ours, place, color="tab:blue", label=None if place else "dpm")
        axes.scatter(theirs, place, color="gray", marker="s", label=None if place else "baseline")
        name = baseline.replace("`", "")
        axes.annotate(name, (theirs, place), (7, -3), textcoords="offset points", color="dimgray")
    axes.set(xscale="log", xlim=(5e-8, 1e3), xlabel="time (less is better)")
    axes.set_xticks([1e-6, 1e-3, 1], ["1 µs", "1 ms", "1 s"])
    axes.set_yticks(range(len(SHOWN)), [measure for measure, _ in SHOWN])
    axes.invert_yaxis()
    axes.legend(loc="lower left")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "performance.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
