"""A grow from 2 members to 4 with a dolfinx function of 100,000 unknowns, against io4dolfinx.

Both sides leave out the making of the mesh and the function space. io4dolfinx writes the function
in the input mesh's order, so that it need not write the mesh too. Only its ADIOS2 backend can.
"""

import tempfile
import time
from pathlib import Path
from typing import Any

import dpm
import numpy as np
from harness import optional, report
from mpi4py import MPI

WORLD, GROWS, SIDE = MPI.COMM_WORLD, 7, 158  # which gives 100,489 unknowns


def set_up(comm: MPI.Intracomm) -> Any:
    from dolfinx import fem, mesh

    return fem.Function(fem.functionspace(mesh.create_unit_square(comm, SIDE, SIDE), ("P", 2)))


def ramp(u: Any) -> np.ndarray:
    return (u.function_space.tabulate_dof_coordinates() @ [2 * SIDE, 4 * SIDE, 0]).round()


def alternate(world: dpm.World) -> list[float]:
    """The set-up is made once for each size, and so takes no part of the pause."""
    u, slope = world.context[world.size]
    space, topology = u.function_space, u.function_space.mesh.topology
    dofs, nodes = space.dofmap.list, u.x.array.reshape(-1, space.dofmap.bs)
    ids, owned = topology.original_cell_index, topology.index_map(2).size_local
    get, put = lambda: nodes[dofs], lambda values: nodes.__setitem__(dofs, values)
    world.items("u", lambda: ids, get, put, lambda: owned)
    for step in world.steps(8 * GROWS + 8):
        assert np.allclose(u.x.array, step * slope)
        u.x.array[:] += slope
        time.sleep(0.01)
        world.comm.Barrier()
        if step % 4 == 3 and step < 8 * GROWS + 4:
            world.resize(6 - world.size)
    return [it.pause for it in world.history if it.new_size == 4][1:]


def through_a_file(io: Any, old: Any, new: Any, path: Path) -> float:
    WORLD.Barrier()
    started = time.perf_counter()
    if old:
        io.write_function_on_input_mesh(path, old, name="u", mode=io.FileMode.write)
    written = WORLD.Ibarrier()
    while not written.Test():
        time.sleep(0.0005)  # spinning would take the writers' cores
    io.read_function(path, new, name="u")
    return max(WORLD.allgather(time.perf_counter() - started))


def main(io: Any) -> None:
    pair = WORLD.Split(0 if WORLD.rank < 2 else MPI.UNDEFINED)
    old, new = set_up(pair) if pair else None, set_up(WORLD)
    functions = {2: (old, old and ramp(old)), 4: (new, ramp(new))}
    ours = dpm.run(alternate, size=2, context=functions, result="all")
    if old:
        old.x.array[:] = ramp(old)
    with tempfile.TemporaryDirectory() as own:
        folder = Path(WORLD.bcast(own))
        theirs = [through_a_file(io, old, new, folder / f"{n}.bp") for n in range(GROWS + 1)][1:]
    assert np.allclose(new.x.array, ramp(new))
    report("a grow with a dolfinx function", ours, "io4dolfinx's write and read", theirs, 0.1)


if __name__ == "__main__" and (io4dolfinx := optional("io4dolfinx")):
    main(io4dolfinx)
