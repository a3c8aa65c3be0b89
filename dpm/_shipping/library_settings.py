"""Settings that well-known libraries keep to themselves, and that change what they compute."""

import copy
import enum
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from dpm._shipping.originals import is_data


class Library(NamedTuple):
    """Each function takes the module. ``held`` gives what a watch can look into."""

    read: Callable[[Any], dict[str, Any]]
    write: Callable[[Any, str, Any], object]
    held: Callable[[Any], Any] | None = None


def _flatten(options: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, it in options.items():
        yield from _flatten(it, f"{prefix}{name}.") if type(it) is dict else [(prefix + name, it)]


def _read_units(units: Any) -> dict[str, Any]:
    registry = units.get_current_unit_registry()
    others = [it for it in registry.all_units if it.name not in vars(units)]
    return {"equivalencies": list(registry.equivalencies), "units": sorted(others, key=str)}


def _set_units(units: Any, key: str, value: list[Any]) -> None:
    (units.add_enabled_units if key == "units" else units.set_enabled_equivalencies)(value)


def _read_plots(matplotlib: Any) -> dict[str, Any]:
    """A backend goes along only if it draws into files, since no other process has a window."""
    found = {k: v for k, v in dict.items(matplotlib.rcParams) if k != "interactive"}
    if str(found["backend"]).lower() not in ("agg", "cairo", "pdf", "pgf", "ps", "svg"):
        del found["backend"]
    return found


def _set_plots(matplotlib: Any, key: str, value: Any) -> None:
    matplotlib.use(value) if key == "backend" else matplotlib.rcParams.update({key: value})


def _list_science_states(state: Any) -> dict[str, Any]:
    return {f"{it.__module__}:{it.__name__}": it for it in state.ScienceState.__subclasses__()}


def _set_science_state(state: Any, name: str, value: Any) -> None:
    __import__(name.partition(":")[0])
    _list_science_states(state)[name]._value = value


def _read_jax(jax: Any) -> dict[str, Any]:
    return {k: v for k, v in jax.config.values.items() if is_data(v) or isinstance(v, enum.Enum)}


def _read_decimal(decimal: Any) -> dict[str, Any]:
    context, names = decimal.getcontext(), ("prec", "rounding", "Emin", "Emax", "capitals", "clamp")
    return {it: getattr(context, it) for it in names} | {"traps": dict(context.traps)}


def _set_numpy(numpy: Any, key: str, value: Any) -> None:
    if key in numpy.geterr():
        numpy.seterr(**{key: value})
    else:  # a call that leaves out the formatter would reset it
        numpy.set_printoptions(**numpy.get_printoptions() | {key: value})


LIBRARIES = {
    "mpmath": Library(lambda m: {"prec": m.mp.prec}, lambda m, k, v: setattr(m.mp, k, v)),
    "pandas": Library(
        lambda m: dict(_flatten(m._config.config._global_config)),
        lambda m, k, v: m.set_option(k, v),
        lambda m: m._config.config._global_config,
    ),
    "matplotlib": Library(_read_plots, _set_plots, lambda m: m.rcParams),
    "sklearn": Library(lambda m: m.get_config(), lambda m, k, v: m.set_config(**{k: v})),
    "scipy.special": Library(lambda m: m.geterr(), lambda m, k, v: m.seterr(**{k: v})),
    "torch": Library(
        lambda m: {"dtype": str(m.get_default_dtype()).removeprefix("torch.")},
        lambda m, k, v: m.set_default_dtype(getattr(m, v)),
    ),
    "jax": Library(_read_jax, lambda m, k, v: m.config.update(k, v)),
    "astropy.units": Library(_read_units, _set_units, lambda m: m.core._unit_registries),
    "astropy.utils.state": Library(
        lambda m: {k: it._value for k, it in _list_science_states(m).items() if "cosmology" in k},
        _set_science_state,
    ),
    "dask.config": Library(
        lambda m: {k: v for k, v in _flatten(m.config) if is_data(v) and k != "scheduler"},
        lambda m, k, v: m.set({k: v}),
        lambda m: m.config,
    ),
    "csv": Library(
        lambda m: {"limit": m.field_size_limit()}, lambda m, k, v: m.field_size_limit(v)
    ),
    "calendar": Library(
        lambda m: {"first": m.firstweekday()}, lambda m, k, v: m.setfirstweekday(v)
    ),
    "decimal": Library(
        _read_decimal, lambda m, k, v: setattr(m.getcontext(), k, v), lambda m: m.getcontext()
    ),
    "matplotlib.colors": Library(  # seaborn's themes change those with names of one letter
        lambda m: {k: m.get_named_colors_mapping()[k] for k in "bgrcmyk"},
        lambda m, k, v: m.get_named_colors_mapping().__setitem__(k, v),
    ),
    "sympy.core.parameters": Library(
        lambda m: dict(vars(m.global_parameters)),
        lambda m, k, v: setattr(m.global_parameters, k, v),
    ),
    "numpy": Library(lambda m: m.geterr() | m.get_printoptions(), _set_numpy),
}
OF_PRECISION = "jax", "mpmath", "torch"  # which decide what an import or an unpickling makes

_own: dict[str, set[str]] = {}  # the keys that an initializer has set


def read(name: str) -> dict[str, Any] | None:
    try:
        return LIBRARIES[name].read(sys.modules[name])
    except (KeyError, AttributeError):  # it is not imported, or is of another version
        return None


def read_all() -> dict[str, dict[str, Any]]:
    return {name: copy.copy(found) for name in LIBRARIES if (found := read(name)) is not None}


def keep_changes(before: dict[str, dict[str, Any]]) -> None:
    for name, now in read_all().items():
        _own[name] = {k for k, v in now.items() if repr(before.get(name, now).get(k)) != repr(v)}


def write(name: str, values: dict[str, Any]) -> None:
    present = read(name) or {}
    for key in values.keys() - _own.get(name, set()):
        if repr(present.get(key)) != repr(values[key]):
            LIBRARIES[name].write(sys.modules[name], key, values[key])
