"""Finding what a change would spoil inside dolfinx and PETSc, where no rehearsal can show it.

Their meshes number and orient the unknowns anew for each partition, but a rehearsal has the same
size. And a fingerprint cannot see a time stepper's earlier steps.
"""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from dpm._data.kinds.array.blocks import Blocks
from dpm._data.kinds.items.access import Items
from dpm._data.kinds.items.holdings import Holdings
from dpm._fingerprint.graph import Graph
from dpm._safety.survey import SCRATCH
from dpm._world.entry import Entry

_MULTISTEP = "bdf", "glle", "glee", "alpha", "alpha2", "eimex"  # types of TS
_RENUMBERED = (
    "is in the order of {}, which numbers its unknowns anew at each size, so a change would "
    "scramble it. Declare it by world.items, with ids that come from the input mesh"
)


def _find(graph: Graph, module: str, name: str) -> Iterator[Any]:
    if kind := getattr(sys.modules.get(module), name, None):
        yield from (it.value for it in graph.nodes.values() if issubclass(type(it.value), kind))


def _is_by_unknown(items: Items, function: Any) -> bool:
    dofmap, mesh = function.function_space.dofmap, function.function_space.mesh
    count, (start, _) = len(items.ids), dofmap.index_map.local_range
    start *= 1 if count == dofmap.index_map.size_local else dofmap.index_map_bs
    lasting = mesh.topology.original_cell_index, mesh.geometry.input_global_indices
    return (
        np.array_equal(items.ids, start + np.arange(count))
        and np.array_equal(items.rows.ravel(), function.x.array[: items.rows.size])
        and not any(np.array_equal(items.ids, it[:count]) for it in lasting)
    )


def _is_oriented(items: Items, function: Any) -> bool:
    """Whether they are the cells' values as they lie in the vector, and some cell is turned."""
    space, count = function.function_space, len(items.ids)
    if not (space.element.needs_dof_transformations and count <= len(space.dofmap.list)):
        return False
    values = function.x.array.reshape(-1, space.dofmap.bs)[space.dofmap.list[:count]].ravel()
    is_turned = space.mesh.topology.get_cell_permutation_info()[:count].any()
    return bool(is_turned and np.array_equal(items.rows.ravel(), values))


def _find_renumbered(graph: Graph, entry: Entry) -> str | None:
    blocks, holdings = entry.data[Blocks], entry.data[Holdings]
    if not (blocks.bound or holdings.bound):
        return None
    functions = list(_find(graph, "dolfinx.fem", "Function"))
    vectors = [("dolfinx", it.x.array) for it in functions]
    for vector in filter(None, _find(graph, "petsc4py.PETSc", "Vec")):
        if (mesh := vector.getDM()) and mesh.getType() == "plex":
            vectors.append(("DMPlex", vector.array_r))
    for name in blocks.bound:
        for library, memory in vectors:
            if np.may_share_memory(blocks[name].padded, memory):
                return f"array {name!r} {_RENUMBERED.format(library)}"
    for name in holdings.bound:
        for function in (it for it in functions if it.x.array.any() and len(holdings[name].ids)):
            if _is_by_unknown(holdings[name], function):
                return f"the data of items {name!r} {_RENUMBERED.format('dolfinx')}"
            if _is_oriented(holdings[name], function):
                return (
                    f"the values of items {name!r} depend on the orientation of the mesh's cells, "
                    "which changes with the size. Have get() apply element.Tt_apply to them, and "
                    "put() element.Tt_inv_apply"
                )
    return None


def _find_multistep(graph: Graph) -> str | None:
    for stepper in filter(None, _find(graph, "petsc4py.PETSc", "TS")):
        if not stepper.getStepNumber() or graph.declared.objects.get(id(stepper)) == SCRATCH:
            continue
        if len(stepper.getTimeSpan()):
            return (
                "PETSc's TS has a time span, whose solutions so far cannot be saved. Solve up to "
                "each time in turn, and keep the solutions in declared data"
            )
        if stepper.getType() in _MULTISTEP:
            return (
                f"PETSc's TS of the type {stepper.getType()!r} needs its earlier steps, which "
                "cannot be saved. Use a one-step method, such as 'rk', 'arkimex' or 'cn'. If it "
                "may start again at first order, give its variable's name to world.scratch"
            )
    return None


def find_problem(graph: Graph, entry: Entry) -> str | None:
    """The items must just have been collected. Local."""
    return _find_renumbered(graph, entry) or _find_multistep(graph)
