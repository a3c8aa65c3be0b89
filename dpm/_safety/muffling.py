"""Hiding what a rehearsal prints, logs and draws, while the program's own threads go on."""

import contextlib
import io
import logging
import os
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import TextIO


class _Muffled(io.TextIOWrapper):
    def __init__(self, real: TextIO, is_real: Callable[[], bool]) -> None:
        super().__init__(open(os.devnull, "wb"))  # noqa: SIM115
        self.write = lambda text: real.write(text) if is_real() else len(text)  # type: ignore[method-assign]
        self.flush = lambda: real.flush() if is_real() else None  # type: ignore[method-assign]


@contextlib.contextmanager
def silence(is_real: Callable[[], bool]) -> Iterator[None]:
    """``is_real`` tells whether the calling thread is no part of the rehearsal."""
    handle, loggers = logging.Logger.handle, set(logging.root.manager.loggerDict)

    def handle_if_real(self: logging.Logger, record: logging.LogRecord) -> None:
        if is_real():
            handle(self, record)

    logging.Logger.handle = handle_if_real  # type: ignore[method-assign]
    try:
        with (
            _Muffled(sys.stdout, is_real) as out,
            _Muffled(sys.stderr, is_real) as err,
            contextlib.redirect_stdout(out),
            contextlib.redirect_stderr(err),
        ):
            yield
    finally:
        logging.Logger.handle = handle  # type: ignore[method-assign]
        for name in logging.root.manager.loggerDict.keys() - loggers:
            getattr(logging.root.manager.loggerDict[name], "handlers", []).clear()


@contextlib.contextmanager
def other_figures() -> Iterator[None]:
    """pyplot draws on whichever figure was made last."""
    registry = getattr(
        sys.modules.get("matplotlib._pylab_helpers"), "Gcf", SimpleNamespace(figs={})
    )
    figures, registry.figs = registry.figs, type(registry.figs)()
    try:
        yield
    finally:
        if registry.figs:
            registry.destroy_all()
        registry.figs = figures
