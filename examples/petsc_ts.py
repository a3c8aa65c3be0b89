"""A population spreads by Fisher's equation. PETSc's TS owns the loop, and chooses the time steps.

Its callback asks world.due() whether to return, and each call counts as a step of the schedule.
"""

import sys

import dpm
import numpy as np
import petsc4py
from mpi4py import MPI
from numpy.typing import NDArray


def start_petsc() -> None:
    petsc4py.init(sys.argv, comm=MPI.COMM_SELF)


def spread(world: dpm.World, n: int, share: float) -> tuple[float, NDArray[np.float64] | None]:
    """Return the time at which it has filled that share of a periodic square, and its density."""
    from petsc4py import PETSc

    ends = ["periodic"] * 2
    da = world.own(PETSc.DMDA().create(2, 1, (n, n), None, ends, stencil_width=1, comm=world.comm))
    (x0, x1), (y0, y1) = da.getRanges()
    u, ghosted = world.own(da.createGlobalVec()), world.own(da.createLocalVec())

    def rate(ts: PETSc.TS, t: float, density: PETSc.Vec, out: PETSc.Vec) -> None:
        da.globalToLocal(density, ghosted)
        p = ghosted.array_r.reshape(y1 - y0 + 2, x1 - x0 + 2)
        near, own = p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:], p[1:-1, 1:-1]
        out.array = (0.2 * (near - 4 * own) + own * (1 - own)).ravel()

    def after_step(ts: PETSc.TS) -> None:
        if u.sum() > share * n * n or world.due():
            ts.setConvergedReason(ts.ConvergedReason.CONVERGED_USER)

    ts = world.own(PETSc.TS().create(world.comm))
    ts.setType("rk")
    ts.setRHSFunction(rate)
    ts.setPostStep(after_step)
    ts.setTolerances(1e-6, 1e-6)
    ts.setExactFinalTime(ts.ExactFinalTime.STEPOVER)
    ts.setMaxTime(1e6)

    box = slice(y0, y1), slice(x0, x1)  # in PETSc, x varies fastest
    y, x = np.mgrid[box] / n
    disc = 1.0 * ((x - 0.3) ** 2 + (y - 0.6) ** 2 < 0.01)
    field = world.array("u", (n, n), box=box, buffer=u.array.reshape(x.shape), init=lambda *_: disc)
    world.keep("ts", ts, "time", "time_step", "step_number")
    for _ in world.steps():
        ts.solve(u)
        if u.sum() > share * n * n:
            break
    return ts.time, field.gather()


if __name__ == "__main__":
    result = dpm.run(spread, 32, 0.9, schedule={20: 4, 50: 3}, initializer=start_petsc)
    if result is not None:
        print(f"The population fills the square at time {result[0]:.3f}")
