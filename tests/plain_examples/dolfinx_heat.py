"""examples/dolfinx_heat.py in plain mpi4py."""

import numpy as np
import ufl
from dolfinx import fem, mesh
from dolfinx.fem.petsc import LinearProblem
from mpi4py import MPI
from numpy.typing import NDArray

SOLVER = {"ksp_type": "cg", "pc_type": "jacobi", "ksp_rtol": 1e-14}


def diffuse(comm: MPI.Intracomm, n: int, steps: int, dt: float) -> NDArray[np.float64] | None:
    square = mesh.create_unit_square(comm, n, n)
    space = fem.functionspace(square, ("Lagrange", 3))
    old, new, v = fem.Function(space), ufl.TrialFunction(space), ufl.TestFunction(space)
    old.interpolate(lambda x: np.exp(-40 * ((x[0] - 0.3) ** 2 + (x[1] - 0.6) ** 2)))
    a = (new * v + dt * ufl.dot(ufl.grad(new), ufl.grad(v))) * ufl.dx
    step = LinearProblem(a, old * v * ufl.dx, petsc_options_prefix="heat", petsc_options=SOLVER)

    for _ in range(steps):
        old.x.array[:] = step.solve().x.array

    x, y = ufl.SpatialCoordinate(square)
    moments = [fem.assemble_scalar(fem.form(old * it * ufl.dx)) for it in (old, x, y)]
    return comm.reduce(np.array(moments))


if __name__ == "__main__":
    result = diffuse(MPI.COMM_WORLD, 12, 20, 0.001)
    if result is not None:
        print(f"The solution's norm is {result[0] ** 0.5:.6f}")
