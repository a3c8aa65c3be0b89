"""Conjugate gradient for the 2-D Poisson equation, resized on the way to convergence."""

import dpm
import numpy as np
from numpy.typing import NDArray

Field = NDArray[np.float64]


def laplacian(padded: Field) -> Field:
    """Minus the five-point Laplacian, with zeros all round the plate."""
    inner = padded[1:-1]
    result = 4 * inner - padded[:-2] - padded[2:]
    result[:, 1:] -= inner[:, :-1]
    result[:, :-1] -= inner[:, 1:]
    return result


def solve(world: dpm.World, n: int, tolerance: float) -> tuple[Field | None, int]:
    def source(start: int, stop: int) -> Field:
        return np.ones((stop - start, n))

    def dot(a: Field, b: Field) -> float:
        return world.comm.allreduce(float(np.vdot(a, b)))

    x = world.array("x", (n, n))
    r = world.array("r", (n, n), init=source)
    p = world.array("p", (n, n), halo=1, init=source)
    s = world.state(rho=dot(r.local, r.local))  # only the first value counts

    for iteration in world.steps():  # noqa: B007
        p.update_halo()
        q = laplacian(p.padded)
        alpha = s.rho / dot(p.local, q)
        x.local += alpha * p.local
        r.local -= alpha * q
        previous, s.rho = s.rho, dot(r.local, r.local)
        if s.rho < (tolerance * n) ** 2:  # the same on every member, so all break together
            break
        p.local = r.local + s.rho / previous * p.local
    return x.gather(), iteration + 1


if __name__ == "__main__":
    if outcome := dpm.run(solve, 128, 1e-10, schedule={40: 3, 81: 1, 120: 2}):
        x, iterations = outcome
        residual = np.abs(laplacian(np.pad(x, ((1, 1), (0, 0)))) - 1).max()
        print(f"Converged in {iterations} iterations; the largest residual is {residual:.1e}")
