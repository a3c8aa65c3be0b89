"""Getting along with IPython: its cells, its tracebacks, and the references that it keeps."""

import contextlib
import functools
import re
import sys
import traceback
import weakref
from typing import Any, TypeVar

from dpm._base.errors import is_dpms

_E = TypeVar("_E", bound=BaseException)
_PLUMBING = "IPython", "concurrent"
_LATEST_OUTPUTS = "_", "__", "___"


def ipython_shell() -> Any:
    module = sys.modules.get("IPython")
    return module.get_ipython() if module else None


def is_notebook() -> bool:
    return hasattr(ipython_shell(), "kernel")


def name_cells(traceback: str) -> str:
    """Call the files in which IPython keeps its cells what its own tracebacks call them."""
    describe = getattr(getattr(ipython_shell(), "compile", None), "format_code_name", None)

    def rename(match: re.Match[str]) -> str:
        names = describe(match[1]) if describe else None
        return " ".join(names) if names else match[0]

    return re.sub(r'File "<(Cell In\[\d+\])>"', r"\1", re.sub(r'File "(.*?)"', rename, traceback))


def _render(error: BaseException) -> list[str]:
    frames = [
        (frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not (is_dpms(frame) or str(frame.f_globals.get("__name__")).startswith(_PLUMBING))
    ]
    lines = traceback.StackSummary.extract(iter(frames)).format()
    calls = "".join(line for line in lines if "get_ipython().run_cell_magic(" not in line)
    return f"{name_cells(calls)}{type(error).__name__}: {error}".splitlines()


def shorten_traceback(error: _E) -> _E:
    """Have IPython show only the user's own lines with the error."""
    if ipython_shell():
        vars(error)["_render_traceback_"] = functools.partial(_render, error)
    return error


def _let_go(kind: type, outcome: Any) -> None:
    shell = ipython_shell()
    if outcome and isinstance(shown := outcome.result, kind) and type(shown) is kind:
        stand_in = outcome.result = weakref.proxy(shown)
        names = [*_LATEST_OUTPUTS, f"_{outcome.execution_count}"]
        for holder in shell.user_ns, shell.user_ns_hidden, vars(shell.displayhook):
            holder.update({name: stand_in for name in names if holder.get(name) is shown})
        outputs = shell.user_ns.get("_oh", {})
        outputs.update({count: stand_in for count, it in outputs.items() if it is shown})
    error = outcome and outcome.error_in_exec
    for frame, _ in traceback.walk_tb(None if error is None else error.__traceback__):
        if is_dpms(frame):
            with contextlib.suppress(RuntimeError):  # it is still running
                frame.clear()
                frame.f_locals  # noqa: B018 (before Python 3.13, this refreshes a copy)


@functools.cache
def _watch(shell: Any, kind: type) -> None:
    shell.events.register("post_run_cell", functools.partial(_let_go, kind))


def hold_weakly(kind: type) -> None:
    """Keep ``Out`` and the last traceback from holding such an object, and so its processes."""
    if shell := ipython_shell():
        _watch(shell, kind)
