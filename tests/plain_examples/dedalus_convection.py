"""examples/dedalus_convection.py in plain mpi4py."""

import dedalus.public as d3
import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray


def convect(comm: MPI.Intracomm, steps: int, nu: float) -> NDArray[np.float64] | None:
    coords = d3.CartesianCoordinates("x", "z")
    dist = d3.Distributor(coords, dtype=float, comm=comm)
    along = d3.RealFourier(coords["x"], 24, (0, 2), dealias=1.5)
    across = d3.ChebyshevT(coords["z"], 12, (0, 1), dealias=1.5)
    heat, flow = (dist.Field(name=it, bases=(along, across)) for it in ("T", "psi"))
    taus = [dist.Field(name=f"tau{i}", bases=along) for i in range(6)]

    u = d3.skew(d3.grad(flow))
    lifted = [d3.Lift(it, across.derivative_basis(2), -1 - i) for i, it in enumerate(taus[:2])]
    lifted += [d3.Lift(it, across.derivative_basis(4), -1 - i) for i, it in enumerate(taus[2:])]
    names = {"T": heat, "psi": flow, "u": u, "nu": nu, "w": d3.lap(flow), "x": coords["x"]}
    names |= {"on_T": sum(lifted[:2]), "on_w": sum(lifted[2:]), "z": coords["z"]}
    problem = d3.IVP([heat, flow, *taus], namespace=names)
    problem.add_equation("dt(T) - nu * lap(T) + on_T = -u @ grad(T)")
    problem.add_equation("dt(w) - nu * lap(w) - Differentiate(T, x) + on_w = -u @ grad(w)")
    for z in 0, 1:
        problem.add_equation(f"T(z={z}) = {1 - z}")
        problem.add_equation(f"psi(z={z}) = 0")
        problem.add_equation(f"Differentiate(psi, z)(z={z}) = 0")
    solver = problem.build_solver(d3.SBDF3)
    x, z = dist.local_grids(along, across)
    heat["g"] = 1 - z + 0.2 * np.sin(np.pi * z) * np.cos(np.pi * x)

    frames = solver.evaluator.add_file_handler("frames", iter=3, max_writes=4)
    frames.add_task(heat)
    limit = d3.CFL(solver, initial_dt=0.1, cadence=2, safety=0.2, max_change=1.2, max_dt=0.5)
    limit.add_velocity(u)
    for _ in range(steps):
        solver.step(limit.compute_timestep())
    return heat.gather_data(layout="c")


if __name__ == "__main__":
    result = convect(MPI.COMM_WORLD, 40, 0.01)
    if result is not None:
        print(f"The strongest roll has the amplitude {abs(result[2:]).max():.6f}")
