"""``world.keep`` of a Dedalus solver, whose state is spread over many objects and all members.

It is the fields, the earlier steps of a multistep scheme, and what the handlers and any CFL have
counted or last evaluated. The code follows Dedalus 3.0.
"""

import functools
import gc
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from dpm._base.errors import UsageError
from numpy.typing import NDArray

Declare = Callable[..., None]  # world.items or world.keep

_COUNTERS = (
    *("sim_time", "iteration", "dt", "_iteration", "stored_dt", "last_sim_div", "last_iter_div"),
    *("set_num", "total_write_num", "file_write_num"),
)
_TIMERS = "start_time_end", "warmup_time_start", "warmup_time_end", "run_time_start"


def is_solver(obj: Any) -> bool:
    solvers = sys.modules.get("dedalus.core.solvers")
    return isinstance(obj, getattr(solvers, "InitialValueSolver", ()))


def _keep_field(
    items: Declare, name: str, find: Callable[[], Any], layout: Any, scales: Any
) -> None:
    """Each point or mode is an item, with its components."""
    domain, width = find().domain, math.prod(it.dim for it in find().tensorsig)
    places = np.ix_(*layout.local_elements(domain, scales))
    ids = np.ravel_multi_index(places, layout.global_shape(domain, scales)).ravel()

    def data() -> Any:
        if layout.index:  # any but that of the coefficients
            find().change_scales(scales)
        return find()[layout]

    def put(values: NDArray[Any]) -> None:
        target = data()
        target[...] = values.T.reshape(target.shape)

    items(name, lambda: ids, lambda: data().reshape(width, len(ids)).T, put)


def _keep_history(items: Declare, name: str, solver: Any) -> None:
    """Each subsystem is an item. It has a column in each of its subproblem's earlier terms."""
    scheme, subproblems = solver.timestepper, [it for it in solver.subproblems if it.size]
    groups = [system.group for it in subproblems for system in it.subsystems]
    ids = [sum((n or 0) % 2**21 << 21 * axis for axis, n in enumerate(it)) for it in groups]
    lengths = [it.LHS.shape[1] for it in subproblems for _ in it.subsystems]
    offsets = np.cumsum([0, *lengths])
    order = np.empty(offsets[-1], int)  # where each value is in a term's buffer
    start = 0
    for it in subproblems:
        size = it.LHS.shape[1] * len(it.subsystems)
        order[start : start + size] = (
            start + np.arange(size).reshape(-1, len(it.subsystems)).T.ravel()
        )
        start += size

    def terms() -> list[Any]:
        return [it.data for it in (*scheme.MX, *scheme.LX, *scheme.F)]

    def put(values: tuple[Any, NDArray[Any]]) -> None:
        for term, column in zip(terms(), values[1].T, strict=True):
            term[order] = column

    items(name, lambda: ids, lambda: (offsets, np.column_stack(terms())[order]), put)


def _find_tools(solver: Any) -> list[Any]:
    """Return the CFL and flow objects of that solver, to which nothing leads from it."""
    tools = sys.modules.get("dedalus.extras.flow_tools")
    kinds = (tools.CFL, tools.GlobalFlowProperty) if tools else ()
    found = [it for it in gc.get_objects() if issubclass(type(it), kinds) and it.solver is solver]
    handlers = solver.evaluator.handlers
    return sorted(
        found, key=lambda it: handlers.index(vars(it).get("frequencies") or it.properties)
    )


def _keep_counters(keep: Declare, name: str, solver: Any, holders: list[Any]) -> None:
    count = len(solver.evaluator.handlers)

    def save() -> list[dict[str, Any]]:
        if len(solver.evaluator.handlers) != count:
            raise UsageError(
                f"call world.keep({name!r}, solver) after making all handlers and any CFL"
            )
        return [{key: getattr(it, key) for key in _COUNTERS if hasattr(it, key)} for it in holders]

    def load(saved: list[dict[str, Any]]) -> None:
        vars(solver).update(dict.fromkeys(_TIMERS, 0.0))  # which only the very first steps set
        for holder, values in zip(holders, saved, strict=True):
            for key, value in values.items():
                setattr(holder, key, value)

    keep(name, save=save, load=load)


def declare(items: Declare, keep: Declare, name: str, solver: Any) -> list[Any]:
    """Return the objects whose other changes are only caches. Collective."""
    evaluator, handlers = sys.modules["dedalus.core.evaluator"], solver.evaluator.handlers
    coefficients, scheme, tools = solver.dist.coeff_layout, solver.timestepper, _find_tools(solver)
    for handler in handlers:
        if type(handler) is evaluator.H5VirtualFileHandler:  # whose files fit only one size
            handler.__class__ = evaluator.H5GatherFileHandler
    dictionaries = [it for it in handlers if isinstance(it, evaluator.DictionaryHandler)]
    if unfilled := [it for it in dictionaries if not it.fields]:
        first = [field["c"].copy() for field in solver.state]
        solver.evaluator.evaluate_handlers(unfilled)
        for field, values in zip(solver.state, first, strict=True):
            field["c"] = values
    for number in range(len(solver.state)):
        _keep_field(
            items,
            f"{name}.state[{number}]",
            functools.partial(solver.state.__getitem__, number),
            coefficients,
            1,
        )
    for number, handler in enumerate(dictionaries):
        for task in handler.tasks:
            find = functools.partial(handler.__getitem__, task["name"])
            label = f"{name}.handlers[{number}][{task['name']}]"
            _keep_field(items, label, find, task["layout"], task["scales"])
    if hasattr(scheme, "MX"):
        _keep_history(items, f"{name}.history", solver)
    _keep_counters(keep, name, solver, [solver, scheme, *handlers, *tools])
    parts = solver, scheme, solver.evaluator, solver.problem, solver.dist
    return [*parts, *solver.state, *handlers, *tools]
