"""The script's top level, which runs again at a handover, a relaunch and a resume."""

import ast
import os
import re

from dpm._base.run_options import RUN_OPTIONS
from dpm._files import audit
from dpm._files.audit import Act
from dpm._files.protection import Protection, Repeated, now, versions_at
from dpm._fingerprint import sources

REMEDY = (
    "The script's top level runs again at each handover, relaunch and resume. Do that in the "
    "function instead, by world.once(name, fn) or world.open(path)"
)
# Conditions that hold again when the script runs again.
_STANDING = re.compile(r"__name__|rank|^[\w.]*(exists|is_?dir|is_?file)\(", re.IGNORECASE)


def _inherited() -> Protection | None:
    if not RUN_OPTIONS.protection:
        return None
    found = Protection(*RUN_OPTIONS.protection)
    return found._replace(until=now()) if RUN_OPTIONS.is_relaunch else found


top_level = Repeated(_inherited(), REMEDY)
_first_run_at: float | None = None
_versions: dict[str, dict[str, tuple[int, int]]] = {}  # of what it destroyed, as the run began


def start_listening() -> None:
    audit.start(top_level.hear)


def begin_run() -> Protection:
    """Return what a later launch must leave alone."""
    global _first_run_at
    _first_run_at = _first_run_at or now()
    _versions.update({path: versions_at(path) for path in top_level.destroyed})
    earlier = top_level.protection or Protection(_first_run_at, {})
    return Protection(earlier.since, earlier.remade | top_level.sizes())


def end_run() -> None:
    """The script may do as it likes with the output of a run that has ended here."""
    top_level.protection = None


def _is_certain(act: Act) -> bool:
    """Whether the script will do it again, as far as the conditions round it show."""
    for filename, line in act.lines:
        if (file := sources.file_named(filename)) is None:
            return False
        for node in ast.walk(file.tree):
            is_around = isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0)
            tests = [it.test for it in ast.walk(node) if isinstance(it, ast.IfExp)] if is_around and node.lineno == line else []  # fmt: skip
            if is_around and isinstance(node, ast.If):
                tests += getattr(node.test, "values", [node.test])
            if not all(_STANDING.search(ast.unparse(test)) for test in tests):
                return False
    return True


def find_threat(checkpoints: str) -> str | None:
    """Describe an act of the top level that would destroy the run's output at a resume."""
    if any((checkpoints + os.sep).startswith(path + os.sep) for path in top_level.destroyed):
        return None  # every run starts afresh
    for path, before in _versions.items():
        act = top_level.destroyed[path]
        if not act.is_logging and versions_at(path).items() - before.items() and _is_certain(act):
            return f"{act} at a resume, and the job writes there. {REMEDY}"
    return None
