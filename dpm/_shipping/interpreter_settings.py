"""The process-wide settings of Python and NumPy that a script may have chosen.

Each setting is a function with its arguments, and calling it makes another process alike.
"""

import contextlib
import fcntl
import functools
import linecache
import locale
import logging
import os
import pickle
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from dpm import _core
from dpm._base import payloads, user_files
from dpm._base.environment import is_own
from dpm._shipping import library_settings, modules
from dpm._shipping.watch import Watch

Setting = tuple[str, Callable[..., Any], tuple[Any, ...]]  # first, its name for the user

SOURCES, PRESETS, DIRECTORY = "the modules' sources", "the modules' values", "the directory"
_ENVIRONMENT, _PATH, _ARGUMENTS = "the environment", "sys.path", "sys.argv"
EARLY = _ENVIRONMENT, DIRECTORY, _PATH, _ARGUMENTS, PRESETS, SOURCES  # the rest may break an import
_OF_A_LIBRARY, _FILTERS = "the settings of ", "the warning filters"
NOT_YET = object()  # what a setting returns if it must be tried again with the next state

_given_path: list[str] = []
_first_values: dict[str, str | None] = {}  # of the environment's variables that have been set
_own_variables: set[str] = set()
_own_filters: list[Any] = []
# Their handlers collect the output of this process alone, and are none of the user's set-up.
_HARNESSES = ("_pytest.", "traitlets.")
_carried: dict[tuple[str, int], logging.Handler] = {}
_configured: set[str] = set()  # a logger that is back at its defaults must be reset elsewhere too


class _ByName(type):
    """Stands for a category of warnings in a filter, so that its library need not be imported."""

    def __subclasscheck__(cls, other: type) -> bool:
        names = cls.__module__, cls.__name__
        return any((base.__module__, base.__name__) == names for base in other.__mro__)


def _set_filters(filters: list[tuple[Any, ...]]) -> None:
    warnings.resetwarnings()
    warnings.filters.extend(_own_filters)  # type: ignore[attr-defined]
    for action, message, (home, name), module, line in filters:
        category = getattr(sys.modules.get(home), name, None) if home != "__main__" else None
        category = category or _ByName(name, (Warning,), {"__module__": home})
        warnings.filters.append((action, message, category, module, line))  # type: ignore[attr-defined]


def _set_logging(levels: dict[int, str], disabled: int, captures: bool) -> None:
    for level, name in levels.items():
        logging.addLevelName(level, name)
    logging.disable(disabled)
    logging.captureWarnings(captures)


def _set_logger(
    name: str, is_modules: bool, level: int, propagate: bool, disabled: bool, handlers: int
) -> object:
    if is_modules and name not in logging.root.manager.loggerDict:
        return NOT_YET  # its import may make it of a class of its own
    logger = logging.getLogger(name)
    logger.setLevel(level)
    logger.propagate, logger.disabled = propagate, disabled
    for key in [key for key in _carried if key[0] == name and key[1] >= handlers]:
        logger.removeHandler(_carried.pop(key))
    return None


def _set_loggers_filters(name: str, filters: list[Any]) -> None:
    logging.getLogger(name).filters = filters


def _standard_stream(handler: logging.Handler) -> str | None:
    stream = getattr(handler, "stream", None)
    names = ("stderr", "stdout", "__stderr__", "__stdout__")
    return next((name.strip("_") for name in names if stream is getattr(sys, name)), None)


def set_handler(name: str, index: int, kind: type, stream: str | None, state: Any) -> None:
    """A handler that an import has made here too stays, since its file may be this process's."""
    logger = logging.getLogger(name)
    if (name, index) in _carried:
        logger.removeHandler(_carried.pop((name, index)))
    own = [handler for handler in _users_handlers(logger) if handler not in _carried.values()]
    if index < len(own) and (type(own[index]), _standard_stream(own[index])) == (kind, stream):
        vars(own[index]).update({key: state[key] for key in ("level", "formatter", "filters")})
        return
    handler: logging.Handler = object.__new__(kind)
    _carried[name, index] = handler
    logging.Handler.__init__(handler)
    vars(handler).update(state, **({"stream": getattr(sys, stream)} if stream else {}))
    logger.addHandler(handler)


def _describe_handler(handler: logging.Handler) -> tuple[type, str | None, dict[str, Any]]:
    stream, state = _standard_stream(handler), dict(vars(handler))
    state.pop("lock", None)
    if stream:
        state.pop("stream", None)
    elif isinstance(handler, logging.FileHandler):
        state |= {"stream": None, "mode": "a"}  # it opens the file at its first line
        # Unless this process appends too, it writes over the lines of the others.
        with contextlib.suppress(TypeError, ValueError, OSError):  # it may not be open
            file: Any = handler.stream
            fcntl.fcntl(file, fcntl.F_SETFL, fcntl.fcntl(file, fcntl.F_GETFL) | os.O_APPEND)
    return type(handler), stream, state


def _is_librarys(logger: logging.Logger) -> bool:
    return not user_files.is_users(logger.name.partition(".")[0])


def _users_handlers(logger: logging.Logger) -> list[logging.Handler]:
    """Leave out a library's handlers, which it adds in each process. A file is the user's."""
    return [
        handler
        for handler in logger.handlers
        if not isinstance(handler, logging.NullHandler)
        and not any(type(h).__module__.startswith(_HARNESSES) for h in (handler, handler.formatter))
        and (isinstance(handler, logging.FileHandler) or not _is_librarys(logger))
    ]


def _logging() -> Iterator[Setting]:
    root = logging.getLogger()
    levels = dict(logging._levelToName)
    captures = warnings.showwarning.__module__ == "logging"
    yield "the logging levels", _set_logging, (levels, root.manager.disable, captures)
    yield "the log record factory", logging.setLogRecordFactory, (logging.getLogRecordFactory(),)
    for name, logger in [("root", root), *root.manager.loggerDict.items()]:
        if not isinstance(logger, logging.Logger):
            continue
        handlers = _users_handlers(logger)
        state = logger.level, logger.propagate, logger.disabled, len(handlers)
        if name in _configured or logger is root or logger.filters or state != (0, True, False, 0):
            _configured.add(name)
            is_modules = name.partition(".")[0] in sys.modules and logger is not root
            is_special = is_modules and type(logger) is not logging.Logger
            yield f"the logger {name!r}", _set_logger, (name, is_special, *state)
            if is_special and not any(isinstance(it, logging.FileHandler) for it in handlers):
                continue
            if not _is_librarys(logger):
                what = f"a filter of the logger {name!r}"
                yield what, _set_loggers_filters, (name, logger.filters)
        for index, handler in enumerate(handlers):
            what = f"handler {index + 1} ({type(handler).__name__}) of the logger {name!r}"
            yield what, set_handler, (name, index, *_describe_handler(handler))


def _call_with_keywords(fn: Callable[..., Any], keywords: dict[str, Any]) -> None:
    fn(**keywords)


def remember_source(filename: str, lines: list[str]) -> None:
    """For code that is in no file, as a notebook's is."""
    linecache.cache[filename] = (sum(map(len, lines)), None, lines, filename)


def set_presets(pickled: bytes, files: set[str]) -> None:
    modules.presets, modules.senders_files = pickle.loads(pickled), files


def _set_library(name: str, pickled: bytes) -> object:
    """Unpickling the values may import the library, so that waits too."""
    if name not in sys.modules:
        modules.awaited.add(name)
        return NOT_YET
    library_settings.write(name, pickle.loads(pickled))
    return None


def _set_decimal(context: Any) -> None:
    """In place, since a module may hold the context."""
    for name in "prec", "rounding", "Emin", "Emax", "capitals", "clamp", "traps":
        setattr(sys.modules["decimal"].getcontext(), name, getattr(context, name))


def _set_path(path: list[str]) -> None:
    """What this process has added itself stays."""
    sys.path[:] = [
        *(it for it in sys.path if it not in (*_given_path, *path) and _given_path),
        *path,
    ]
    _given_path[:] = path
    sys.path_importer_cache.clear()  # a module may have been written since


def _set_arguments(arguments: list[str]) -> None:
    sys.argv[:] = arguments


def _set_environment(changes: dict[str, str | None]) -> None:
    for name in changes:
        _first_values.setdefault(name, os.environ.get(name))
    for name, value in (_first_values | changes).items():
        if name not in _own_variables:
            os.environ.pop(name, None) if value is None else os.environ.update({name: value})
    time.tzset()


def follows_imports(what: str) -> bool:
    """Whether the setting must be made again after an import."""
    return what.startswith(_OF_A_LIBRARY) or "the logger " in what


@contextlib.contextmanager
def keeping_changes(own: set[str]) -> Iterator[None]:
    """What is changed within this stays. Settings that stay as a whole are added to ``own``."""

    def describe() -> dict[str, str]:
        listed = (it for it in list_all(os.environ) if not it[0].startswith(in_parts))
        return {what: repr(args) for what, _, args in listed}

    in_parts = _PATH, _FILTERS, _OF_A_LIBRARY
    before, variables, filters = describe(), dict(os.environ), list(warnings.filters)
    libraries = library_settings.read_all()
    yield
    own.update(what for what, _ in describe().items() ^ before.items())
    _own_variables.update(name for name, _ in os.environ.items() ^ variables.items())
    _own_filters.extend(it for it in warnings.filters if it not in filters)
    library_settings.keep_changes(libraries)


def _list_probes() -> list[Callable[[], Any]]:
    """Each submit calls them. NumPy's own getters are slow, and from 2.1 read these variables."""
    probes = [_core.working_directory, sys.getrecursionlimit]
    probes.append(functools.partial(sys.modules["_locale"].setlocale, locale.LC_ALL))
    try:
        core: Any = sys.modules["numpy._core"]
        return [*probes, core.umath._extobj_contextvar.get, core.printoptions.format_options.get]
    except (KeyError, AttributeError):
        return [*probes, np.geterr, np.get_printoptions]


def watch() -> Watch:
    """Cover the settings that programs do change as they go."""
    known = logging.root.manager.loggerDict
    loggers = [logging.root, *(it for it in known.values() if isinstance(it, logging.Logger))]
    bindings = [
        (known, None),
        (sys.modules, None),
        (modules.latest, 0),
        (vars(warnings), "filters"),
    ]
    logging.root.isEnabledFor(-1)  # whose answer it forgets when any level changes
    bindings += [(vars(sys), "path"), (vars(sys), "argv"), (logging.root._cache, -1)]  # type: ignore[attr-defined]
    bindings += [(it.handlers, None) for it in loggers if not _is_librarys(it)]
    held = [sys.path, sys.argv, warnings.filters, os.environ._data]  # type: ignore[attr-defined]
    probes = _list_probes()
    for name in library_settings.read_all().keys() - {"numpy"}:
        library, module = library_settings.LIBRARIES[name], sys.modules[name]
        held += [library.held(module)] if library.held else []
        probes += [] if library.held else [functools.partial(library.read, module)]
    if decimal := sys.modules.get("decimal"):
        probes.append(decimal.getcontext)
        held.append(decimal.getcontext())
    return Watch(held, bindings, probes)


def list_all(first_environment: Mapping[str, str]) -> Iterator[Setting]:
    """Of the environment it gives what has changed, since a new process begins with the first."""
    names = {name for name, _ in os.environ.items() ^ first_environment.items()}
    changes = {it: os.environ.get(it) for it in sorted(names) if not is_own(it, is_far=False)}
    yield _ENVIRONMENT, _set_environment, (changes,)
    yield DIRECTORY, os.chdir, (_core.working_directory() or ".",)
    yield _PATH, _set_path, (list(sys.path),)
    yield _ARGUMENTS, _set_arguments, (list(sys.argv),)
    yield "the recursion limit", sys.setrecursionlimit, (sys.getrecursionlimit(),)
    if hasattr(sys, "get_int_max_str_digits"):
        yield "the limit on digits", sys.set_int_max_str_digits, (sys.get_int_max_str_digits(),)
    yield "the locale", locale.setlocale, (locale.LC_ALL, locale.setlocale(locale.LC_ALL))
    for name, values in library_settings.read_all().items():
        yield f"{_OF_A_LIBRARY}{name}", _set_library, (name, payloads.dumps_by_value(values))
    yield "np.seterrcall", np.seterrcall, (np.geterrcall(),)
    yield "NumPy's print options", _call_with_keywords, (np.set_printoptions, np.get_printoptions())
    if decimal := sys.modules.get("decimal"):
        context = decimal.getcontext().copy()
        context.clear_flags()
        yield "the decimal context", _set_decimal, (context,)
    yield from _logging()
    filters = [
        (action, message, (category.__module__, category.__name__), module, line)
        for action, message, categories, module, line in warnings.filters
        for category in (categories if isinstance(categories, tuple) else [categories])
    ]
    yield _FILTERS, _set_filters, (filters,)
