"""``world.keep`` of a Dedalus field or solver. The code follows Dedalus 3.0.

A solver's state is spread over many objects: the fields, the earlier steps of a multistep scheme,
and what the handlers and any CFL have counted or last evaluated.
"""

import gc
import math
import re
import sys
from collections.abc import Callable
from functools import partial
from numbers import Number
from operator import getitem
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
_TIMER = re.compile("_time_(start|end)|init_time|last_wall_div|^_sim_time")
_TOOLS = {"CFL": "frequencies", "GlobalFlowProperty": "properties"}  # and the handler of each


def _is(obj: Any, module: str, name: str) -> bool:
    return issubclass(type(obj), getattr(sys.modules.get(f"dedalus.{module}"), name, ()))


def is_keepable(obj: Any) -> bool:
    return _is(obj, "core.solvers", "InitialValueSolver") or _is(obj, "core.field", "Field")


def _find_space(field: Any) -> str:
    """The layouts between these two depend on the size."""
    return "c" if field.layout is field.dist.coeff_layout else "g"


def _keep_values(items: Declare, name: str, find: Callable[[], Any], space: Any = None) -> None:
    """Each point or mode is an item. Without a ``space``, the field stays in its present one."""

    def data() -> Any:
        return find()[space or _find_space(find())]

    def ids() -> Any:
        data()
        field = find()
        places = np.ix_(*field.layout.local_elements(field.domain, field.scales))
        shape = field.layout.global_shape(field.domain, field.scales)
        return np.ravel_multi_index(places, shape).ravel()

    def put(values: NDArray[Any]) -> None:
        data()[...] = values.T.reshape(data().shape)

    width = math.prod(it.dim for it in find().tensorsig)
    items(name, ids, lambda: data().reshape(width, data().size // width).T, put)


def _keep_field(items: Declare, keep: Declare, name: str, find: Callable[[], Any]) -> None:
    """It is not transformed, since that would drop what its modes cannot hold."""

    def load(saved: tuple[str, Any]) -> None:
        field = find()
        if (_find_space(field), field.scales) != saved:
            field.preset_scales(saved[1])
            field.preset_layout(saved[0])

    keep(f"{name}.layout", save=lambda: (_find_space(find()), find().scales), load=load)
    _keep_values(items, name, find)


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


def _read_numbers(holder: Any) -> dict[str, Any]:
    """Those of the wall clock are left out."""
    numbers = {key: it for key, it in vars(holder).items() if isinstance(it, Number)}
    return {key: it for key, it in numbers.items() if not _TIMER.search(key)}


def _keep_counters(keep: Declare, name: str, solver: Any, holders: list[Any]) -> None:
    """Other numbers are kept once the steps have changed them, so a resume can set a new end."""
    count, firsts = len(solver.evaluator.handlers), list(map(_read_numbers, holders))

    def read(holder: Any, first: dict[str, Any]) -> dict[str, Any]:
        changed = {key: it for key, it in _read_numbers(holder).items() if it != first.get(key)}
        return changed | {key: getattr(holder, key) for key in _COUNTERS if hasattr(holder, key)}

    def save() -> Any:
        if len(solver.evaluator.handlers) != count:
            call = f"world.keep({name!r}, solver)"
            raise UsageError(f"call {call} after making all handlers and any CFL")
        return list(map(read, holders, firsts)), [field.scales for field in solver.state]

    def load(saved: Any) -> None:
        vars(solver).update(dict.fromkeys(_TIMERS, 0.0))  # which only the very first steps set
        for holder, values in zip(holders, saved[0], strict=True):
            for key, value in values.items():
                setattr(holder, key, value)
        for field, scales in zip(solver.state, saved[1], strict=True):
            field.change_scales(scales)

    keep(name, save=save, load=load)


def _list_parameters(solver: Any) -> list[Any]:
    """Return the other fields on the right sides and in the handlers' tasks, such as a forcing."""
    tasks = (task["operator"] for it in solver.evaluator.handlers for task in it.tasks)
    kind = sys.modules["dedalus.core.field"].Field
    found = {id(field): field for it in tasks for field in it.atoms(kind)}
    known = set(map(id, (*solver.state, solver.problem.time)))
    return [field for key, field in found.items() if key not in known]


def _keep_solver(
    items: Declare, keep: Declare, name: str, solver: Any, tools: list[Any]
) -> list[Any]:
    evaluator, handlers = sys.modules["dedalus.core.evaluator"], solver.evaluator.handlers
    for handler in handlers:
        if type(handler) is evaluator.H5VirtualFileHandler:  # whose files fit only one size
            handler.__class__ = evaluator.H5GatherFileHandler
    dictionaries = [it for it in handlers if isinstance(it, evaluator.DictionaryHandler)]
    parameters = _list_parameters(solver)
    if unfilled := [it for it in dictionaries if not it.fields]:
        fields = *solver.state, *parameters
        first = [(field.layout, field.scales, field.data.copy()) for field in fields]
        solver.evaluator.evaluate_handlers(unfilled)
        for field, (layout, scales, values) in zip(fields, first, strict=True):
            field.preset_scales(scales)
            field.preset_layout(layout)
            field.data[...] = values
    for number in range(len(solver.state)):
        _keep_values(items, f"{name}.state[{number}]", partial(getitem, solver.state, number), "c")
    for number in range(len(parameters)):
        _keep_field(
            items, keep, f"{name}.parameters[{number}]", partial(getitem, parameters, number)
        )
    for number, handler in enumerate(dictionaries):
        for place, task in enumerate(handler.tasks):
            label = f"{name}.handlers[{number}][{place}]"
            _keep_field(items, keep, label, partial(getitem, handler, task["name"]))
    if hasattr(solver.timestepper, "MX"):
        _keep_history(items, f"{name}.history", solver)
    holders = [solver, solver.timestepper, *handlers, *tools]
    _keep_counters(keep, name, solver, holders)
    return [*holders, solver.evaluator, solver.problem, *solver.state, *parameters]


def declare(items: Declare, keep: Declare, name: str, obj: Any) -> list[Any]:
    """Return the objects whose other changes are only caches. Collective."""
    if _is(obj, "core.field", "Field"):
        _keep_field(items, keep, name, lambda: obj)
        return [obj]
    # Nothing leads from a solver to its CFL and flow objects, or to the user's other operators.
    others = [it for it in gc.get_objects() if str(type(it).__module__).startswith("dedalus.")]
    tools = [
        tool
        for handler in obj.evaluator.handlers
        for tool in others
        if type(tool).__name__ in _TOOLS and getattr(tool, _TOOLS[type(tool).__name__]) is handler
    ]
    operators = [it for it in others if _is(it, "core.future", "Future")]
    return [*_keep_solver(items, keep, name, obj, tools), obj.dist, *operators]
