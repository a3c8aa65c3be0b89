"""Implicit heat steps with dolfinx. Its numbering changes with the size, but a cell's index in the
input mesh does not, so the solution is kept cell by cell.
"""

import dpm
import numpy as np
import ufl
from dolfinx import fem, mesh
from dolfinx.fem.petsc import LinearProblem
from numpy.typing import NDArray

SOLVER = {"ksp_type": "cg", "pc_type": "jacobi", "ksp_rtol": 1e-14}


def diffuse(world: dpm.World, n: int, steps: int, dt: float) -> NDArray[np.float64] | None:
    square = mesh.create_unit_square(world.comm, n, n)
    space = fem.functionspace(square, ("Lagrange", 3))
    old, new, v = fem.Function(space), ufl.TrialFunction(space), ufl.TestFunction(space)
    old.interpolate(lambda x: np.exp(-40 * ((x[0] - 0.3) ** 2 + (x[1] - 0.6) ** 2)))
    a = (new * v + dt * ufl.dot(ufl.grad(new), ufl.grad(v))) * ufl.dx
    step = LinearProblem(a, old * v * ufl.dx, petsc_options_prefix="heat", petsc_options=SOLVER)

    dofs, nodes = space.dofmap.list, old.x.array.reshape(-1, space.dofmap.bs)
    ids, owned = square.topology.original_cell_index, square.topology.index_map(2).size_local
    get, put = lambda: nodes[dofs], lambda values: nodes.__setitem__(dofs, values)
    world.items("u", lambda: ids, get, put, lambda: owned)
    for _ in world.steps(steps):
        old.x.array[:] = step.solve().x.array

    x, y = ufl.SpatialCoordinate(square)
    moments = [fem.assemble_scalar(fem.form(old * it * ufl.dx)) for it in (old, x, y)]
    return world.comm.reduce(np.array(moments))


if __name__ == "__main__":
    result = dpm.run(diffuse, 12, 20, 0.001, schedule={5: 4, 12: 3})
    if result is not None:
        print(f"The solution's norm is {result[0] ** 0.5:.6f}")
