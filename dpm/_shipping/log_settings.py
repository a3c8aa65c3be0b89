"""The set-up of ``logging``, as calls that make another process's alike."""

import contextlib
import fcntl
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from dpm._base import user_files

NOT_YET = object()  # what a setting returns if it must be tried again after an import
# Their handlers collect the output of this process alone, and are none of the user's set-up.
_HARNESSES = ("_pytest.", "traitlets.")
_carried: dict[tuple[str, int], logging.Handler] = {}
_configured: set[str] = set()  # a logger that is back at its defaults must be reset elsewhere too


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


def list_all() -> Iterator[tuple[str, Any, tuple[Any, ...]]]:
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


def list_bindings() -> list[tuple[Any, Any]]:
    """Return those that a watch needs."""
    known = logging.root.manager.loggerDict
    loggers = [logging.root, *(it for it in known.values() if isinstance(it, logging.Logger))]
    logging.root.isEnabledFor(-1)  # whose answer it forgets when any level changes
    lists = [(it.handlers, None) for it in loggers if not _is_librarys(it)]
    return [(known, None), (logging.root._cache, -1), *lists]  # type: ignore[attr-defined]
