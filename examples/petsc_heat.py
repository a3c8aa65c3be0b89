"""Implicit heat steps with petsc4py. A DMDA chooses the layout, and a Vec holds the data.

PETSc's options reach every member: python petsc_heat.py -ksp_type cg -pc_type jacobi -dt 0.002
"""

import sys

import dpm
import numpy as np
import petsc4py
from mpi4py import MPI
from numpy.typing import NDArray


def start_petsc() -> None:
    # PETSc starts and ends collectively over this communicator, but members come and go singly.
    petsc4py.init(sys.argv, comm=MPI.COMM_SELF)


def diffuse(world: dpm.World, n: int, steps: int) -> NDArray[np.float64] | None:
    from petsc4py import PETSc  # at the top, this would start PETSc without its options

    r = PETSc.Options().getReal("dt", 0.001) * (n + 1) ** 2
    da = world.own(PETSc.DMDA().create(sizes=(n, n), stencil_width=1, comm=world.comm))
    (x0, x1), (y0, y1) = da.getRanges()

    matrix, row, column = world.own(da.createMat()), PETSc.Mat.Stencil(), PETSc.Mat.Stencil()
    for j in range(y0, y1):
        for i in range(x0, x1):
            row.index = i, j
            matrix.setValueStencil(row, row, 1 + 4 * r)
            for neighbour in (i - 1, j), (i + 1, j), (i, j - 1), (i, j + 1):
                if min(neighbour) >= 0 and max(neighbour) < n:
                    column.index = neighbour
                    matrix.setValueStencil(row, column, -r)
    matrix.assemble()
    ksp = world.own(PETSc.KSP().create(world.comm))
    ksp.setOperators(matrix)
    ksp.setFromOptions()

    u, old = world.own(da.createGlobalVec()), world.own(da.createGlobalVec())
    box = slice(y0, y1), slice(x0, x1)  # in PETSc, x varies fastest
    y, x = np.mgrid[box] / n
    disc = 100.0 * ((x - 0.3) ** 2 + (y - 0.6) ** 2 < 0.05)
    field = world.array("u", (n, n), box=box, buffer=u.array.reshape(x.shape), init=lambda *_: disc)
    for _ in world.steps(steps):
        u.copy(old)
        ksp.solve(old, u)
    return field.gather()


if __name__ == "__main__":
    result = dpm.run(diffuse, 32, 20, schedule={5: 4, 12: 3}, initializer=start_petsc)
    if result is not None:
        print(f"The hottest point is at {result.max():.2f} degrees")
