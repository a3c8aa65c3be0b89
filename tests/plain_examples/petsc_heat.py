"""examples/petsc_heat.py in plain mpi4py."""

import sys

import numpy as np
import petsc4py
from mpi4py import MPI
from numpy.typing import NDArray


def diffuse(comm: MPI.Intracomm, n: int, steps: int) -> NDArray[np.float64] | None:
    from petsc4py import PETSc  # at the top, this would start PETSc without its options

    r = PETSc.Options().getReal("dt", 0.001) * (n + 1) ** 2
    da = PETSc.DMDA().create(sizes=(n, n), stencil_width=1, comm=comm)
    (x0, x1), (y0, y1) = da.getRanges()

    matrix, row, column = da.createMat(), PETSc.Mat.Stencil(), PETSc.Mat.Stencil()
    for j in range(y0, y1):
        for i in range(x0, x1):
            row.index = i, j
            matrix.setValueStencil(row, row, 1 + 4 * r)
            for neighbour in (i - 1, j), (i + 1, j), (i, j - 1), (i, j + 1):
                if min(neighbour) >= 0 and max(neighbour) < n:
                    column.index = neighbour
                    matrix.setValueStencil(row, column, -r)
    matrix.assemble()
    ksp = PETSc.KSP().create(comm)
    ksp.setOperators(matrix)
    ksp.setFromOptions()

    u, old = da.createGlobalVec(), da.createGlobalVec()
    box = slice(y0, y1), slice(x0, x1)  # in PETSc, x varies fastest
    y, x = np.mgrid[box] / n
    u.array = 100.0 * ((x - 0.3) ** 2 + (y - 0.6) ** 2 < 0.05).ravel()
    for _ in range(steps):
        u.copy(old)
        ksp.solve(old, u)
    whole = np.zeros((n, n))
    whole[box] = u.array.reshape(x.shape)
    return comm.reduce(whole)


if __name__ == "__main__":
    petsc4py.init(sys.argv)
    result = diffuse(MPI.COMM_WORLD, 32, 20)
    if result is not None:
        print(f"The hottest point is at {result.max():.2f} degrees")
