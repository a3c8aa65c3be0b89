"""examples/petsc_ts.py in plain mpi4py."""

import sys

import numpy as np
import petsc4py
from mpi4py import MPI
from numpy.typing import NDArray


def spread(comm: MPI.Intracomm, n: int, share: float) -> tuple[float, NDArray[np.float64] | None]:
    """Return the time at which it has filled that share of a periodic square, and its density."""
    from petsc4py import PETSc

    ends = ["periodic"] * 2
    da = PETSc.DMDA().create(2, 1, (n, n), None, ends, stencil_width=1, comm=comm)
    (x0, x1), (y0, y1) = da.getRanges()
    u, ghosted = da.createGlobalVec(), da.createLocalVec()

    def rate(ts: PETSc.TS, t: float, density: PETSc.Vec, out: PETSc.Vec) -> None:
        da.globalToLocal(density, ghosted)
        p = ghosted.array_r.reshape(y1 - y0 + 2, x1 - x0 + 2)
        near, own = p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:], p[1:-1, 1:-1]
        out.array = (0.2 * (near - 4 * own) + own * (1 - own)).ravel()

    def after_step(ts: PETSc.TS) -> None:
        if u.sum() > share * n * n:
            ts.setConvergedReason(ts.ConvergedReason.CONVERGED_USER)

    ts = PETSc.TS().create(comm)
    ts.setType("rk")
    ts.setRHSFunction(rate)
    ts.setPostStep(after_step)
    ts.setTolerances(1e-6, 1e-6)
    ts.setExactFinalTime(ts.ExactFinalTime.STEPOVER)
    ts.setMaxTime(1e6)

    box = slice(y0, y1), slice(x0, x1)  # in PETSc, x varies fastest
    y, x = np.mgrid[box] / n
    u.array = 1.0 * ((x - 0.3) ** 2 + (y - 0.6) ** 2 < 0.01).ravel()
    ts.solve(u)
    whole = np.zeros((n, n))
    whole[box] = u.array.reshape(x.shape)
    return ts.time, comm.reduce(whole)


if __name__ == "__main__":
    petsc4py.init(sys.argv)
    result = spread(MPI.COMM_WORLD, 32, 0.9)
    if MPI.COMM_WORLD.rank == 0:
        print(f"The population fills the square at time {result[0]:.3f}")
