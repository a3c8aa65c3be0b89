"""A halo update of a periodic 3-D array, with edges and corners, against MPI's and PETSc's."""

import itertools
from collections.abc import Callable
from typing import Any

import dpm
import numpy as np
from harness import optional, race, report
from mpi4py import MPI

GRIDS = {2: (2, 1, 1), 8: (2, 2, 2)}
DIRECTIONS = [step for step in itertools.product((-1, 0, 1), repeat=3) if any(step)]
Update = tuple[Callable[[], object], np.ndarray]  # the call, and the padded block that it fills


def by_neighbours(world: dpm.World, local: np.ndarray) -> Update:
    """One subarray goes in each of the 26 directions, and arrives from the opposite one."""
    padded, side, grid = np.pad(local, 1), len(local), GRIDS[world.size]
    cell = np.array(np.unravel_index(world.rank, grid))

    def find_ranks(sign: int) -> list[int]:
        cells = (cell + sign * np.array(DIRECTIONS)).T
        return np.ravel_multi_index(tuple(cells), grid, mode="wrap").tolist()

    def describe(starts: dict[int, int]) -> list[Any]:
        types = [
            MPI.DOUBLE.Create_subarray(
                padded.shape, [1 if s else side for s in step], [starts[s] for s in step]
            ).Commit()
            for step in DIRECTIONS
        ]
        return [padded, [1] * len(types), [0] * len(types), [*map(world.own, types)]]

    graph = world.own(world.comm.Create_dist_graph_adjacent(find_ranks(-1), find_ranks(1)))
    sent, received = describe({-1: 1, 0: 1, 1: side}), describe({-1: side + 1, 0: 1, 1: 0})
    return lambda: graph.Neighbor_alltoallw(sent, received), padded


def by_petsc(world: dpm.World, local: np.ndarray, petsc: Any) -> Update:
    grid = GRIDS[world.size][::-1]  # PETSc names the fastest axis first
    da = petsc.DMDA().create(
        sizes=[len(local) * ranks for ranks in grid],
        proc_sizes=grid,
        boundary_type=("periodic",) * 3,
        stencil_type="box",
        stencil_width=1,
        comm=world.comm,
    )
    world.own(da)
    owned, ghosted = world.own(da.createGlobalVec()), world.own(da.createLocalVec())
    owned.array[:] = local.ravel()
    return lambda: da.globalToLocal(owned, ghosted), ghosted.array


def compare(world: dpm.World, side: int, repeats: int, petsc: Any) -> None:
    shape = [side * ranks for ranks in GRIDS[world.size]]
    u = world.array("u", shape, axis=(0, 1, 2), halo=1, periodic=True)
    u.local = world.rng(1).random((side,) * 3)
    u.update_halo()
    baselines = {"`Neighbor_alltoallw`": by_neighbours(world, u.local)}
    if petsc:
        baselines["PETSc's `globalToLocal`"] = by_petsc(world, u.local, petsc)
    ours, *theirs = race([u.update_halo, *(call for call, _ in baselines.values())], repeats, 21)
    for (name, (_, padded)), samples in zip(baselines.items(), theirs, strict=True):
        assert np.array_equal(padded.ravel(), u.padded.ravel())
        report(f"a halo, {world.size} members of {side}³", ours, name, samples, 1)


if __name__ == "__main__":
    library = optional("petsc4py.PETSc")
    dpm.run(compare, 32, 200, library)
    dpm.run(compare, 128, 10, library)
