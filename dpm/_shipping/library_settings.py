"""Settings that well-known libraries keep to themselves, and that change what they compute."""

import copy
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple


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
    return {"equivalencies": list(registry.equivalencies)}


def _list_science_states(state: Any) -> dict[str, Any]:
    return {f"{it.__module__}:{it.__name__}": it for it in state.ScienceState.__subclasses__()}


def _set_science_state(state: Any, name: str, value: Any) -> None:
    __import__(name.partition(":")[0])
    _list_science_states(state)[name]._value = value


LIBRARIES = {
    "mpmath": Library(lambda m: {"prec": m.mp.prec}, lambda m, k, v: setattr(m.mp, k, v)),
    "pandas": Library(
        lambda m: dict(_flatten(m._config.config._global_config)),
        lambda m, k, v: m.set_option(k, v),
        lambda m: m._config.config._global_config,
    ),
    "matplotlib": Library(
        lambda m: {k: v for k, v in dict.items(m.rcParams) if k not in ("backend", "interactive")},
        lambda m, k, v: m.rcParams.update({k: v}),
        lambda m: m.rcParams,
    ),
    "sklearn": Library(lambda m: m.get_config(), lambda m, k, v: m.set_config(**{k: v})),
    "scipy.special": Library(lambda m: m.geterr(), lambda m, k, v: m.seterr(**{k: v})),
    "torch": Library(
        lambda m: {"dtype": str(m.get_default_dtype()).removeprefix("torch.")},
        lambda m, k, v: m.set_default_dtype(getattr(m, v)),
    ),
    "jax": Library(
        lambda m: {"jax_enable_x64": m.config.jax_enable_x64}, lambda m, k, v: m.config.update(k, v)
    ),
    "astropy.units": Library(_read_units, lambda m, k, v: m.set_enabled_equivalencies(v)),
    "astropy.utils.state": Library(
        lambda m: {k: it._value for k, it in _list_science_states(m).items() if "cosmology" in k},
        _set_science_state,
    ),
    "numpy": Library(lambda m: m.geterr(), lambda m, k, v: m.seterr(**{k: v})),
}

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
