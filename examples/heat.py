"""Heat spreading over a plate, on 2, then 4, then 1, then 3 members.

Run it with `mpiexec -n 2 python heat.py`, or with plain `python heat.py`.
"""

import argparse

import dpm
import numpy as np
from numpy.typing import NDArray

Field = NDArray[np.float64]


def heat(world: dpm.World, n: int, steps: int) -> Field | None:
    def hot_spots(start: int, stop: int) -> Field:
        y, x = np.mgrid[start:stop, :n] / n
        disc = (x - 0.3) ** 2 + (y - 0.3) ** 2 < 0.02
        bar = (abs(x - 0.7) < 0.05) & (abs(y - 0.6) < 0.25)
        return 100.0 * disc + 140.0 * bar

    u = world.array("u", (n, n), halo=1, init=hot_spots)
    for _ in world.steps(steps):
        u.update_halo()
        p = u.padded
        p[1:-1, 1:-1] = 0.2 * (
            p[1:-1, 1:-1] + p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:]
        )
    return u.gather()


def save_picture(field: Field, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5, 4), layout="constrained")
    axes = figure.subplots()
    figure.colorbar(axes.imshow(field, cmap="inferno"), label="temperature")
    axes.set_title("Computed on 2, 4, 1 and 3 members")
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--n", type=int, default=384, help="points along each side")
    parser.add_argument("--steps", type=int, default=6000)
    parser.add_argument("--picture", help="a PNG file to save the field in")
    options = parser.parse_args()
    n, steps = options.n, options.steps

    # The two spares start in the background, so that growing does not wait for them.
    schedule = {steps // 4: 4, steps // 2: 1, 3 * steps // 4: 3}
    elastic = dpm.run(
        heat, n, steps, size=2, schedule=schedule, reserve=2, leavers="park", progress=True
    )
    fixed = dpm.run(heat, n, steps, progress=False)
    if elastic is None:  # only rank 0 gets the result
        return
    if elastic.tobytes() != fixed.tobytes():
        raise SystemExit("The field differs from a fixed-size run's.")
    print("The field equals a fixed-size run's, bit for bit.")
    if options.picture:
        save_picture(elastic, options.picture)
        print(f"Saved {options.picture}")


if __name__ == "__main__":
    main()
